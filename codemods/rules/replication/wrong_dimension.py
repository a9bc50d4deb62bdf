import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import ANY, Part, Path, makers, taken_from, trace
from codemods.analysis.inference.values import Container
from codemods.analysis.pytorch.layouts import RECURRENT, inputs_behind, recurrent_layers
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    is_constant,
    is_spread,
    last_name,
    module_of,
    parent,
    returned,
    same,
    string,
    text,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.batches import scattered_arguments, values_of
from codemods.rules.replication.helpers.matrix_products import matrix_products

_CAUSAL_MASK = "generate_square_subsequent_mask"
_MASKS = ("attn_mask", "src_mask", "tgt_mask")
_KEEP_A_MATRIX = torch_api.words(
    "to cuda float bool triu tril triu_ tril_ softmax masked_fill detach contiguous type_as t"
)
_SIZED = torch_api.words("ones zeros rand randn full empty")


def find(project: Project) -> Iterator[Diagnosis]:
    if not project.fact(Scattering).calls:
        return
    yield from _recurrent_faults(project)
    for node, parameter in {
        (node, parameter): None for _, node, parameter in project.fact(scattered_arguments)
    }:
        if _is_for_the_whole_batch(project, node, parameter):
            yield Diagnosis(
                node,
                f"DataParallel splits the matrix `{text(node)}` along dimension 0, like a batch, but each "
                "replica needs all of it; make it a buffer, or build it in `forward`",
            )
    for call, split in project.fact(Scattering).calls.items():
        is_detector = any(
            getattr(it, "name", "").startswith("torchvision.models.detection.") for it in split.models
        )
        lists = [
            node
            for other, node, it in project.fact(scattered_arguments)
            if other is call and _takes_samples(project, it)
        ]
        for node in call.args[:1] if is_detector else lists:
            if any(isinstance(it, Container) and it.kind == "list" for it in values_of(project, node)[0]):
                yield Diagnosis(
                    node,
                    f"DataParallel splits each sample in the list `{text(node)}`, not the list itself; pad "
                    "and stack the samples into one tensor",
                )


def _recurrent_faults(project: Project) -> Iterator[Diagnosis]:
    scattering = project.fact(Scattering)
    for layer in project.calls_to(*RECURRENT):
        for call in filter(None, map(call_of, project.containers.references(layer))):
            if not scattering.runs_on_chunk(call) or not recurrent_layers(project, call):
                continue
            state, steps = argument(call, 1, "hx"), argument(call, 0, "input")
            if state and _is_passed_in(project, state):
                yield Diagnosis(
                    state,
                    "this hidden state has the batch in dimension 1, but DataParallel scatters and gathers "
                    "along dimension 0; pass and return it as `state.transpose(0, 1)`, and transpose it "
                    "back around the RNN",
                )
            elif _is_returned(project, call):
                yield Diagnosis(
                    call,
                    "the hidden state that this returns has the batch in dimension 1, but DataParallel "
                    "gathers along dimension 0; return it as `state.transpose(0, 1)`",
                )
            elif (
                steps
                and _is_time_major(layer)
                and any(map(scattering.inputs.get, inputs_behind(project, steps, 2)))
            ):
                yield Diagnosis(
                    steps,
                    "this RNN has the time steps in dimension 0, which DataParallel splits; wrap with "
                    "`dim=1`, or put the batch first and set `batch_first=True`",
                )


def _is_returned(project: Project, call: ast.Call) -> bool:
    """Whether the RNN's hidden state is returned unchanged to a wrapper that gathers along dimension 0."""
    splits = project.fact(Scattering).splits.values()
    results = (
        it for split in splits if split.is_along_rows for body in split.forwards for it in returned(body)
    )
    parts = makers(project, [(result, path) for result in results for path in ((), (ANY,))])
    # Indexing an LSTM's state picks `h` or `c`. Indexing any other picks a layer, with the batch first.
    is_lstm = any(last_name(layer.func) == "LSTM" for layer in recurrent_layers(project, call))
    return any(
        node is call and path[:1] in ((1,), (ANY,)) and len(path) <= 1 + is_lstm for node, path in parts
    )


def _is_time_major(layer: ast.Call) -> bool:
    batch_first = argument(layer, 4, "batch_first")
    return is_constant(batch_first, False) or not (batch_first or is_spread(layer) or len(layer.args) > 4)


def _is_passed_in(project: Project, state: ast.expr) -> bool:
    """Whether a hidden state arrives unchanged from a wrapper that scatters along dimension 0."""
    scattering = project.fact(Scattering)

    def step(node: ast.AST, path: Path) -> list[Part]:
        match node:
            case ast.arg() if node not in scattering.inputs:
                return [(it, path) for it in scattering.passed_to(node)]
            case ast.Call(func=ast.Attribute(attr="detach" | "contiguous" | "to" | "cuda", value=value)):
                return [(value, path)]
        return taken_from(project, node, path)

    reached = {node for node, _ in trace([(state, ()), (state, (ANY,))], step)}
    return any(
        it in reached and not is_constant(node, None) for _, node, it in project.fact(scattered_arguments)
    )


def _is_for_the_whole_batch(project: Project, node: ast.expr, parameter: ast.arg) -> bool:
    uses = project.fact(Scattering).uses(parameter)
    if any(_has_no_batch_index(project, use) for use in uses):
        return True
    if not any(_is_used_as_a_matrix(use) for use in uses):
        return False
    return _is_square(project, node)


def _has_no_batch_index(project: Project, use: ast.Name) -> bool:
    """Whether it is `adjacency` in `mm(adjacency, x)`, or an `einsum` operand without the batch index."""
    for _, left, right in matrix_products(module_of(use)):
        operation = parent(use)
        is_flat = isinstance(operation, ast.Call) and last_name(operation.func) in ("mm", "spmm")
        if left is use and is_flat and set(inputs_behind(project, right)) - set(inputs_behind(project, use)):
            return True
    call = call_taking(use)
    if call is None or last_name(call.func) != "einsum" or not (formula := string(call.args[0])):
        return False
    operands, _, result = formula.replace(" ", "").partition("->")
    indices = dict(zip(call.args[1:], operands.split(","), strict=False))
    has_batch = (it for it, own in indices.items() if own[:1] == result[:1] and inputs_behind(project, it))
    return result[:1].isalpha() and result[0] not in indices.get(use, result) and any(has_batch)


def _is_used_as_a_matrix(use: ast.Name) -> bool:
    call, outer = call_taking(use), parent(use)
    is_mask = "mask" in use.id or getattr(outer, "arg", "") in _MASKS
    is_product = any(use in product[1:] for product in matrix_products(module_of(use)))
    return is_product or (is_mask and (call is not None or isinstance(outer, ast.Compare)))


def _is_square(project: Project, node: ast.AST, depth: int = 4) -> bool:
    """Whether a tensor is made with two equal sizes, as a causal mask or an adjacency matrix is."""
    if isinstance(node, ast.Call) and last_name(node.func) == _CAUSAL_MASK:
        return True
    found = makers(project, [(node, ())]) if depth else []
    return bool(found) and all(not path and _makes_a_square(project, it, depth - 1) for it, path in found)


def _makes_a_square(project: Project, node: ast.AST, depth: int) -> bool:
    if isinstance(node, ast.Compare | ast.BinOp | ast.UnaryOp):
        operands = [it for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)]
        tensors = [it for it in operands if not isinstance(it, ast.Constant)]
        return bool(tensors) and all(_is_square(project, it, depth) for it in tensors)
    if not isinstance(node, ast.Call):
        return False
    name, is_function = last_name(node.func), any(it.count(".") == 1 for it in project.names(node.func))
    if name in _KEEP_A_MATRIX:
        source = argument(node, 0) if is_function else getattr(node.func, "value", None)
        return source is not None and _is_square(project, source, depth + 1)
    sizes = getattr(node.args[0], "elts", node.args) if node.args else []
    is_sized = name in _SIZED and len(sizes) == 2 and same(*sizes)
    return name == _CAUSAL_MASK or (is_function and (name == "eye" or is_sized))


def _takes_samples(project: Project, parameter: ast.arg) -> bool:
    """Whether `forward` pads the items of an argument, or gives each a batch dimension for a layer."""
    for use in scopes.uses(parameter):
        if (call := call_taking(use)) and last_name(call.func) == "pad_sequence":
            return True
        loop = parent(use)
        items = project.containers.reads(loop.target) if isinstance(loop, ast.For | ast.comprehension) else []
        for item in items:
            match outer := parent(item):
                case ast.Attribute(attr="unsqueeze") if (call := call_of(outer)) and text(call).endswith(
                    "(0)"
                ):
                    layer = call_taking(call)
                case ast.Subscript(slice=ast.Constant(value=None)):
                    layer = call_taking(outer)
                case _:
                    continue
            if layer and any(map(project.classes.is_layer, project.infer(layer.func))):
                return True
    return False


RULE = Rule(
    name="wrong-dimension",
    group="replication",
    title="Report inputs that are scattered along the wrong dimension",
    finds="""Inputs of a wrapper whose first dimension is not the batch: an RNN's hidden state, the input of
        an RNN without `batch_first`, a mask or adjacency matrix for the whole batch, and the samples in a
        list. Also a hidden state that is returned.""",
    why="""DataParallel splits every tensor along dimension 0. On two GPUs a replica gets half of the layers
        of a hidden state, half of a matrix, or half of each image's channels. Split time steps raise no
        error: the second replica starts in the middle of the sequence.""",
    error="RuntimeError: Expected hidden size (2, 3, 4), got [1, 6, 4]",
    remedy="""There is no automatic fix, because it changes the module's interface. Put the batch first in all
        that is passed and returned, or wrap with `dim=1`. Keep a matrix for the whole batch in a buffer.""",
    example=Example(
        """
        import torch
        from torch import nn

        class Speller(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.GRU(3, 4, num_layers=2, batch_first=True)

            def forward(self, x, state):
                return self.rnn(x, state)

        model = nn.DataParallel(Speller())
        y, state = model(torch.ones(6, 5, 3), torch.zeros(2, 6, 4))
        """
    ),
    find=find,
)
