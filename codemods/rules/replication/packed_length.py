import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import ANY, Part, Path, makers
from codemods.analysis.pytorch.layouts import PACK, elementwise_operands, inputs_behind, upstream
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    function_of,
    inside,
    is_constant,
    is_spread,
    module_of,
    parent,
    returned,
    statement_of,
    within,
)
from codemods.editing.edits import AddArgument, Fix, Insert, fix
from codemods.rules.base import Diagnosis, Example, Rule

_UNPACK = "torch.nn.utils.rnn.pad_packed_sequence"


def find(project: Project) -> Iterator[Diagnosis]:
    scattering = project.fact(Scattering)
    calls = project.calls_to(_UNPACK) if scattering.splits else ()
    for call in calls:
        if argument(call, 3, "total_length") or is_spread(call) or not scattering.runs_on_chunk(call):
            continue
        if _is_returned(project, call):
            harm = "so their outputs cannot be gathered"
        elif _is_combined_with_input(project, call):
            harm = "which may be shorter than the input that it is combined with"
        else:
            continue
        found = _with_total_length(project, call)
        remedy = (
            "the fix pads to the input's length" if found else "pass the input's length as `total_length`"
        )
        yield Diagnosis(call, f"each replica pads to its own longest sequence, {harm}; {remedy}", found)


def _comes_from(project: Project, node: ast.AST, call: ast.Call, path: Path = ()) -> bool:
    return any(it is call and rest[:1] != (1,) for it, rest in upstream(project, node, 2, path))


def _is_returned(project: Project, call: ast.Call) -> bool:
    results = (result for forward in project.fact(Scattering).forwards for result in returned(forward))
    outputs: list[Part] = [(result, path) for result in results for path in ((), (ANY,))]
    # Look through a final `transpose` or `permute`, as is usual before `cross_entropy`.
    for node, path in makers(project, outputs):
        match node:
            case ast.Call(func=ast.Attribute(attr="transpose" | "permute", value=tensor)) if not path:
                outputs.append((tensor, ()))
    return any(_comes_from(project, node, call, path) for node, path in outputs)


def _is_combined_with_input(project: Project, call: ast.Call) -> bool:
    """Matches `states * mask`, where the mask has the padded length of the whole batch."""
    packing = _packing(project, call)
    given = argument(packing, 1, "lengths") if packing else None
    lengths = {it.id for it in within(given, ast.Name)} if given else set()
    for body in project.fact(Scattering).bodies:
        for group in elementwise_operands(body):
            others = [node for node in group if not _comes_from(project, node, call)]
            inputs = (it for node in others for it in inputs_behind(project, node, 2))
            if len(others) < len(group) and any(
                it.arg not in lengths and not scopes.default_of(it) for it in inputs
            ):
                return True
    return False


def _packing(project: Project, call: ast.Call) -> ast.Call | None:
    """The one call of `pack_padded_sequence` whose result comes back through an RNN."""
    sequence = argument(call, 0, "sequence")
    found = makers(project, [(sequence, ())]) if sequence else []
    for _ in range(3):  # stacked layers
        layers = [it for it, path in found if path == (0,) and isinstance(it, ast.Call) and it.args]
        found = makers(project, [(layer.args[0], ()) for layer in layers]) if layers else found
    match found:
        case [(ast.Call(func=function) as packing, ())] if PACK in project.names(function):
            return packing
    return None


def _with_total_length(project: Project, call: ast.Call) -> Fix | None:
    packing = _packing(project, call)
    padded = argument(packing, 0, "input") if packing else None
    if packing is None or padded is None or function_of(packing) is not function_of(call):
        return None
    batch_first = argument(packing, 2, "batch_first")
    if not is_constant(batch_first, True) and not (batch_first is None or is_constant(batch_first, False)):
        return None
    size = f".size({int(is_constant(batch_first, True))})"
    # The input's variable may have been reassigned. Any earlier tensor of the same length will do.
    earlier = (it for it, path in upstream(project, padded, 2) if not path and isinstance(it, ast.Name))
    for name in earlier:
        is_same = function_of(name) is function_of(call) and isinstance(name.ctx, ast.Load)
        if is_same and scopes.means_the_same_at(name, call):
            return fix(AddArgument(call, (f"total_length={name.id}{size}",)), safe=False)
    return _with_length_variable(packing, padded, size, call)


def _with_length_variable(packing: ast.Call, padded: ast.expr, size: str, call: ast.Call) -> Fix | None:
    """Saves the length in a new variable before packing, and passes that."""
    statement = statement_of(packing)
    is_free = not scopes.bindings_by_scope(module_of(call), "total_length")
    if not is_free or within(padded, ast.Call) or not inside(call, parent(statement)):
        return None
    noted = Insert(statement, ("total_length = ", padded, size))
    return fix(noted, AddArgument(call, ("total_length=total_length",)), safe=False)


RULE = Rule(
    name="packed-length",
    group="replication",
    title="Pad every replica's sequences to the same length",
    finds="""`pad_packed_sequence` without `total_length` in a model that the project wraps, if its result is
        returned or combined with an input.""",
    why="""Each replica pads to the longest sequence of its own chunk. The outputs then differ in length,
        and no longer fit the masks of the whole batch.""",
    error="RuntimeError: Input tensor at index 1 has invalid shape [2, 3, 4], but expected [2, 7, 4]",
    remedy="""The fix passes the input's padded length. It is unsafe, because on one device the output grows
        too if the input is padded beyond its longest sequence.""",
    example=Example(
        """
        from torch import nn
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        class Reader(nn.GRU):
            def forward(self, x, lengths):
                packed, _ = super().forward(pack_padded_sequence(x, lengths.cpu(), True))
                return pad_packed_sequence(packed, True)[0]

        model = nn.DataParallel(Reader(3, 4))
        """,
        """
        from torch import nn
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        class Reader(nn.GRU):
            def forward(self, x, lengths):
                packed, _ = super().forward(pack_padded_sequence(x, lengths.cpu(), True))
                return pad_packed_sequence(packed, True, total_length=x.size(1))[0]

        model = nn.DataParallel(Reader(3, 4))
        """,
    ),
    find=find,
)
