import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.dataflow import assigned, follow, next_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.wrappers import wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import argument, call_of, is_constant, last_name, parent, text
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule

_TRANSPOSES = ("t", "transpose", "permute")
_ELEMENTWISE = torch_api.words(
    """abs add bool byte clamp clone cpu cuda div double eq exp float ge gt half int le log long lt mul ne
    neg pow relu sigmoid sqrt sub tanh to type type_as"""
)


def find(project: Project) -> Iterator[Diagnosis]:
    modules = dict.fromkeys(module for name in (*_TRANSPOSES, "T") for module in project.mentioning(name))
    for view in (view for module in modules for view in module.attributes.get("view", ())):
        if _flattens(view) and _keeps_transposed_layout(view.value):
            yield _diagnosis(project, view, "keeps the layout of a transposed tensor")
    for tensor in follow(_scattered_inputs(project), lambda node: next_reads(project, node)):
        method = parent(tensor)
        if isinstance(method, ast.Attribute) and method.attr == "view" and _flattens(method):
            yield _diagnosis(
                project, method, "is a chunk that DataParallel scatters along a dimension other than 0"
            )


def _diagnosis(project: Project, view: ast.Attribute, cause: str) -> Diagnosis:
    fault, call = f"`{text(view.value)}` {cause}, so `view` fails", call_of(view)
    if call and any(map(_is_written_to, project.containers.references(call))):
        return Diagnosis(
            view, f"{fault}; make it contiguous first, since `reshape` may copy and this view is written to"
        )
    return Diagnosis(view, f"{fault}; the fix uses `reshape`", fix(replace(view, view.value, ".reshape")))


def _is_written_to(tensor: ast.expr) -> bool:
    return torch_api.is_in_place(last_name(parent(tensor))) or mutation(tensor) is not None


def _flattens(view: ast.Attribute) -> bool:
    """Matches `view(-1)`, `view(size, -1)` and `view(-1, size)`.

    Other views usually split a dimension, which works with any strides.
    """
    call = call_of(view)
    sizes = [ast.unparse(size) for size in call.args] if call and len(call.args) <= 2 else []
    return "-1" in sizes and (len(sizes) == 1 or "1" in sizes or _has_many_dimensions(view.value))


def _has_many_dimensions(node: ast.expr) -> bool:
    """Whether it comes from `transpose` or `permute`. After `t()`, a 2-D view may just keep the shape."""
    return any(
        isinstance(it, ast.Call) and last_name(it.func) in _TRANSPOSES[1:] for it in follow([node], _operands)
    )


def _keeps_transposed_layout(tensor: ast.expr) -> bool:
    """Whether a tensor is computed element-wise from a transposed one.

    Old releases made such results contiguous. `x.t().view(-1)` itself never worked, so it is not matched.
    """
    computed = (it for it in follow([tensor], _operands) if _is_elementwise(it))
    return any(map(_transposes, follow(computed, _operands)))


def _is_elementwise(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in _ELEMENTWISE
    return isinstance(node, ast.Compare | ast.UnaryOp) or (
        isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult)
    )


def _transposes(node: ast.expr) -> bool:
    method = node.func if isinstance(node, ast.Call) else node
    return isinstance(method, ast.Attribute) and method.attr in (
        _TRANSPOSES if method is not node else ("T",)
    )


def _operands(node: ast.expr) -> list[ast.expr]:
    """The operand whose strides the result of an expression inherits."""
    match node:
        case ast.Name():
            return assigned(node)
        case ast.Subscript(value=whole, slice=ast.Slice()) | ast.Attribute(attr="data", value=whole):
            return [whole]
        case ast.Call(func=ast.Attribute(attr="detach", value=whole)):
            return [whole]
        case _ if not _is_elementwise(node):
            return []
        case ast.Call(func=ast.Attribute(value=owner), args=args):
            return args[:1] if last_name(owner) in ("torch", "F") else [owner]
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            return [right if isinstance(left, ast.Constant) else left]
        case ast.UnaryOp(operand=operand):
            return [operand]
    return []


def _scattered_inputs(project: Project) -> Iterator[ast.expr]:
    """The reads of `forward`'s arguments in a model that is wrapped with a `dim` other than 0.

    The first GPU gets a view of the batch, which is then not contiguous.
    """
    for wrap, model in project.fact(wraps).items():
        if (dim := argument(wrap, None, "dim")) and not is_constant(dim, 0):
            classes = (getattr(value, "cls", None) for value in project.infer(model))
            for forward in (it for cls in classes if cls for it in project.classes.methods(cls, "forward")):
                yield from (
                    use for parameter in scopes.parameters(forward)[1:] for use in scopes.uses(parameter)
                )


RULE = Rule(
    name="noncontiguous-view",
    group="legacy",
    title="Reshape tensors that are no longer contiguous",
    finds="""A `view` that flattens a tensor which was computed element-wise from a transposed one, as in the
        usual top-k accuracy. Also one that flattens an input which DataParallel scatters along a dimension
        other than 0.""",
    why="""Old releases of torch made these tensors contiguous. Today they keep the strides of their source,
        which `view` cannot flatten.""",
    error="RuntimeError: view size is not compatible with input tensor's size and stride",
    remedy="""The fix calls `reshape`, which returns a view where possible and a copy otherwise. A view that
        is written to is only reported.""",
    example=Example(
        """
        def hits(scores, target, k):
            correct = scores.topk(5)[1].t().eq(target.view(1, -1))
            return correct[:k].view(-1).sum()
        """,
        """
        def hits(scores, target, k):
            correct = scores.topk(5)[1].t().eq(target.view(1, -1))
            return correct[:k].reshape(-1).sum()
        """,
    ),
    find=find,
)
