import ast
from collections.abc import Iterator

from codemods.analysis import scopes
from codemods.analysis.boundary import Boundary
from codemods.analysis.project import Project
from codemods.analysis.syntax import Def, ancestors, argument, is_constant, is_spread, text
from codemods.analysis.values import External, Plain
from codemods.editing.edits import AddArgument, Edit, Fix, RemoveArgument, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.batches import loaders_behind

_MOST_DEFAULTS = 2


def find(project: Project) -> Iterator[Diagnosis]:
    for call, split in project.fact(Boundary).calls.items():
        if not call.args or not call.keywords or any(word.arg is None for word in call.keywords):
            continue
        if not all(_is_no_tensor(project, word.value) for word in call.keywords) or _drops_last(
            project, call
        ):
            continue
        is_known = len(split.forwards) == 1 and all(getattr(it, "cls", None) for it in split.models)
        found = _by_position(project, call, split.forwards[0]) if is_known else None
        yield Diagnosis(
            call.keywords[0],
            "if a batch has fewer chunks than there are GPUs, as the last may, the spare replicas get only the "
            f"keywords and fail; {'the fix passes' if found else 'pass'} them by position",
            found,
        )


def _is_no_tensor(project: Project, node: ast.expr) -> bool:
    """One tensor among the keywords limits them to its own number of chunks."""
    return all(
        isinstance(it, Plain) or (isinstance(it, External) and it.name.startswith("argparse."))
        for it in project.infer(node)
    )


def _drops_last(project: Project, call: ast.Call) -> bool:
    loops = (outer for outer in ancestors(call) if isinstance(outer, ast.For))
    loaders = [loader for loop in loops for loader, _ in loaders_behind(project, loop.target)]
    return bool(loaders) and all(is_constant(argument(it, None, "drop_last"), True) for it in loaders)


def _by_position(project: Project, call: ast.Call, forward: Def) -> Fix | None:
    """A default that is written out in between must be one that reads the same everywhere."""
    targets = {target.node for target in project.calls.targets(call)}
    if is_spread(call) or forward.decorator_list or targets - {forward}:
        return None
    left, edits = {word.arg: word for word in call.keywords}, list[Edit]()
    for parameter in scopes.parameters(forward)[1 + len(call.args) :]:
        if word := left.pop(parameter.arg, None):
            edits += [RemoveArgument(call, word), AddArgument(call, (text(word.value),))]
        elif left and isinstance(default := scopes.default_of(parameter), ast.Constant):
            edits.append(AddArgument(call, (text(default),)))
        elif left:
            return None
    is_short = len(edits) - 2 * len(call.keywords) <= _MOST_DEFAULTS
    return fix(*edits) if is_short and not left else None


RULE = Rule(
    name="short-last-batch",
    group="replication",
    title="Pass a wrapper's options by position",
    finds="""A call of a wrapper that passes its tensors by position, and only other values by keyword. A loop
        over a loader with `drop_last=True` is left alone.""",
    why="""A batch of one sample, or of five on four GPUs, has fewer chunks than there are GPUs. DataParallel
        still copies the keywords to every GPU, and calls the spare replicas with nothing else. So training fails
        at the end of an epoch.""",
    error="TypeError: forward() missing 1 required positional argument: 'x'",
    remedy="""The fix passes the keywords by position. Where `forward` does not allow that, pass one tensor by
        keyword too, or set `drop_last=True`.""",
    example=Example(
        """
        import torch
        from torch import nn

        class Scaled(nn.Linear):
            def forward(self, x, scale=1.0):
                return super().forward(x) * scale

        model = nn.DataParallel(Scaled(4, 2))
        y = model(torch.ones(1, 4), scale=2.0)
        """,
        """
        import torch
        from torch import nn

        class Scaled(nn.Linear):
            def forward(self, x, scale=1.0):
                return super().forward(x) * scale

        model = nn.DataParallel(Scaled(4, 2))
        y = model(torch.ones(1, 4), 2.0)
        """,
    ),
    find=find,
)
