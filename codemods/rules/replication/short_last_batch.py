import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, UNKNOWN, External, Instance, Plain
from codemods.analysis.pytorch.scattering import Scattering, Split
from codemods.analysis.source.syntax import Def, ancestors, argument, is_constant, is_spread
from codemods.editing.edits import AddArgument, Edit, Fix, RemoveArgument, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.batches import loaders_behind


def find(project: Project) -> Iterator[Diagnosis]:
    for call, split in project.fact(Scattering).calls.items():
        if not call.args or not call.keywords or any(word.arg is None for word in call.keywords):
            continue
        if not all(_is_no_tensor(project, word.value) for word in call.keywords):
            continue
        if not split.is_along_rows or _drops_last(project, call):
            continue
        found = _by_keyword(project, call, split)
        if found or not _is_converted(project, call):
            yield Diagnosis(
                call.keywords[0],
                "if a batch splits into fewer chunks than there are GPUs, as the last one may, the spare "
                f"replicas get only the keyword arguments and fail; {'the fix passes' if found else 'pass'} "
                "the tensors by keyword too",
                found,
            )


def _is_converted(project: Project, call: ast.Call) -> bool:
    """Whether the script is converted already. Under torchrun, a rank without a chunk does not fail."""
    return any(getattr(it, "name", "").startswith("ddp_support.") for it in project.infer(call.func))


def _is_no_tensor(project: Project, node: ast.expr) -> bool:
    """Whether it is certainly not a tensor. With a tensor among the keywords, there are no spare replicas."""
    return all(
        isinstance(it, Plain) or (isinstance(it, External) and it.name.startswith("argparse."))
        for it in project.infer(node)
    )


def _drops_last(project: Project, call: ast.Call) -> bool:
    loops = (outer for outer in ancestors(call) if isinstance(outer, ast.For))
    loaders = [loader for loop in loops for loader, _ in loaders_behind(project, loop.target)]
    return bool(loaders) and all(is_constant(argument(it, None, "drop_last"), True) for it in loaders)


def _by_keyword(project: Project, call: ast.Call, split: Split) -> Fix | None:
    """The fix that names the positional arguments.

    None if a pre-hook, decorator or `__call__` may need them.
    """
    bodies = [*split.forwards, *(target.node for target in project.calls.targets(call))]
    names = {tuple(it.arg for it in body.args.args[1 : 1 + len(call.args)]) for body in bodies}
    is_plain = all(
        isinstance(it, Def) and it.name == "forward" and not (it.decorator_list or it.args.posonlyargs)
        for it in bodies
    )
    is_known = all(
        isinstance(it, Instance) and project.classes.methods(it.cls, "forward")
        for it in split.models - {NONE}
    )
    if is_spread(call) or not (is_plain and is_known) or [len(it) for it in names] != [len(call.args)]:
        return None
    if any(project.attributes("register_forward_pre_hook")) or UNKNOWN in project.infer(call.func):
        return None
    edits: list[Edit] = [RemoveArgument(call, node) for node in call.args]
    edits += [
        AddArgument(call, (f"{name}=", node), at)
        for at, (name, node) in enumerate(zip(names.pop(), call.args, strict=True))
    ]
    return fix(*edits)


RULE = Rule(
    name="short-last-batch",
    group="replication",
    title="Pass tensors by keyword beside a wrapper's options",
    finds="""A call of a wrapper that passes its tensors by position, and only other values by keyword. A loop
        over a loader with `drop_last=True` is left alone.""",
    why="""A batch of one sample, or of five on four GPUs, splits into fewer chunks than there are GPUs.
        DataParallel still copies the keyword arguments to every GPU, and calls the spare replicas with
        nothing else. So training fails at the end of an epoch.""",
    error="TypeError: forward() missing 1 required positional argument: 'x'",
    remedy="""The fix passes the tensors by keyword too, so DataParallel uses only as many replicas as there
        are chunks. The fault does not arise under torchrun, so in a converted script it is reported only if
        there is a fix.""",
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
        y = model(x=torch.ones(1, 4), scale=2.0)
        """,
    ),
    find=find,
)
