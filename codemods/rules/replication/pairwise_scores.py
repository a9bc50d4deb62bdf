import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.layouts import has_batch_rows, is_a_matrix
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    assigned_value,
    call_taking,
    is_constant,
    last_name,
    module_of,
    parent,
    string,
    text,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.matrix_products import Product, matrix_products

_OUTER_EINSUM = re.compile(r"(\w)\w*,(?!\1)(\w)\w*->(?=\w*\1)(?=\w*\2)\w+")


def find(project: Project) -> Iterator[Diagnosis]:
    scattering = project.fact(Scattering)
    for module in sorted(set(map(module_of, scattering.bodies)), key=lambda module: module.path):
        for operation, first, second in [*_products_and_distances(project, module), *_other_pairs(module)]:
            if not scattering.runs_on_chunk(operation) or _keeps_the_diagonal(operation):
                continue
            if all(has_batch_rows(project, side) for side in (first, second)):
                yield Diagnosis(
                    operation,
                    "this compares all pairs of samples, but a replica has only its own chunk of the "
                    "batch; return the features, and compare them after the call",
                )


def _products_and_distances(project: Project, module: Module) -> Iterator[Product]:
    for operation, left, right in matrix_products(module):
        if project.fact(Scattering).runs_on_chunk(operation):
            variable = scopes.bindings(right) if isinstance(right, ast.Name) else []
            sources = [
                _transposed(project, it) if it else None for it in [*map(assigned_value, variable)] or [right]
            ]
            if len(sources) == 1 and sources[0]:
                yield operation, left, sources[0]
    for call in module.calls("cdist"):
        if (
            len(call.args) > 1
            and project.fact(Scattering).runs_on_chunk(call)
            and is_a_matrix(project, call.args[0])
        ):
            yield call, call.args[0], call.args[1]


def _transposed(project: Project, node: ast.AST) -> ast.expr | None:
    """`x` for `x.t()`, `x.T`, `x.transpose(0, 1)` and similar."""
    match node:
        case ast.Call(func=ast.Attribute(attr="contiguous" | "detach", value=inner)):
            return _transposed(project, inner)
        case (
            ast.Attribute(attr="T", value=matrix)
            | ast.Call(func=ast.Attribute(attr="t", value=matrix), args=[])
        ):
            return matrix
        case ast.Call(func=ast.Attribute(attr="t"), args=[matrix]):
            return matrix
        case ast.Call(func=ast.Attribute(attr="transpose" | "permute", value=matrix), args=[*given, a, b]):
            tensor, swapped = given[0] if given else matrix, {text(a), text(b)}
            if len(given) < 2 and (
                swapped == {"0", "1"} or (swapped == {"-1", "-2"} and is_a_matrix(project, tensor))
            ):
                return tensor
    return None


@per_file
def _other_pairs(module: Module) -> list[Product]:
    """The `einsum` calls and broadcasts, such as `a[:, None] - b[None]`, that pair all rows."""
    found: list[Product] = []
    for call in module.calls("einsum"):
        match call.args:
            case [formula, first, second] if _OUTER_EINSUM.fullmatch(
                (string(formula) or "").replace(" ", "")
            ):
                found.append((call, first, second))
    rows: list[ast.expr] = [call for call in module.calls("unsqueeze") if _unsqueezed(call, 0)]
    rows += (
        [it for it in module.unordered(ast.Subscript) if _unsqueezed(it, 0)] if "[None" in module.text else []
    )
    for row in rows:
        operation = call_taking(row) or parent(row)
        operands = operation.args if isinstance(operation, ast.Call) else ast.iter_child_nodes(operation)
        columns = [column for operand in operands if (column := _unsqueezed(operand, 1))]
        if columns and isinstance(operation, ast.Call | ast.BinOp) and (matrix := _unsqueezed(row, 0)):
            found.append((operation, columns[0], matrix))
    return found


def _unsqueezed(node: ast.AST, dimension: int) -> ast.expr | None:
    """`x` for `x.unsqueeze(dimension)`, or for `x[...]` with `None` at that position."""
    match node:
        case ast.Call(func=ast.Attribute(attr="unsqueeze", value=tensor), args=[place]):
            return tensor if is_constant(place, dimension) else None
        case ast.Subscript(value=tensor, slice=index):
            places = [is_constant(it, None) for it in getattr(index, "elts", [index])]
            return tensor if places.count(True) == 1 and places.index(True) == dimension else None
    return None


def _keeps_the_diagonal(operation: ast.expr) -> bool:
    call = call_taking(operation)
    return last_name(call.func if call else parent(operation)) in ("diag", "diagonal")


RULE = Rule(
    name="pairwise-scores",
    group="replication",
    title="Report scores between samples that a replica cannot see",
    finds="""A product, distance or similarity between all pairs of rows, in a model that the project wraps,
        where the rows of both sides come from its inputs.""",
    why="""A replica sees only its own chunk. On N GPUs a matrix of scores comes back with one Nth of its
        columns, and a contrastive loss has one Nth of its negatives, with no error.""",
    error="",
    remedy="""There is no automatic fix, because it changes the module's interface. Return the features from
        `forward`, and compare them after the call, where they are gathered.""",
    example=Example(
        """
        from torch import nn

        class Matcher(nn.Linear):
            def forward(self, images, texts):
                return nn.functional.normalize(images) @ texts.t()

        model = nn.DataParallel(Matcher(4, 4))
        """
    ),
    find=find,
)
