import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, Made
from codemods.analysis.pytorch.wrappers import wrapper_uses, wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    arguments,
    block_of,
    conditions,
    function_of,
    last_name,
    parent,
    same,
    statement_of,
    targets_of,
    text,
)
from codemods.editing.edits import Code, Edit, Fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.unfit_modules import Unfit, why_unfit


def find(project: Project) -> Iterator[Diagnosis]:
    for wrap, model in project.fact(wraps).items():
        values = project.infer(model)
        for value in values:
            if not isinstance(value, Instance | Made) or not (unfit := why_unfit(project, value)):
                continue
            message = (
                f"{unfit.name} sets `{unfit.state}` in `forward` and reads it later, but a replica's "
                "attributes are lost after the call"
            )
            if (
                value.call
                and len(values) == 1
                and unfit.part
                and (found := _moved(project, wrap, model, value.call, unfit))
            ):
                yield Diagnosis(wrap, f"{message}; the fix wraps its `{unfit.part[1]}` instead", found)
            elif unfit.part or isinstance(value, Made):  # forward-state reports the project's own classes
                yield Diagnosis(
                    wrap, f"{message}; wrap the part that does the work, such as its backbone, instead"
                )


def _moved(project: Project, wrap: ast.Call, model: ast.expr, builder: ast.Call, unfit: Unfit) -> Fix | None:
    """The fix that moves the wrap from the whole model to one argument of its constructor."""
    assert unfit.part
    part = argument(builder, *unfit.part)
    extra = [node for node in (*wrap.args, *wrap.keywords) if node is not model and node is not parent(model)]
    tests = [test for test in conditions(wrap) if test not in conditions(builder)]
    needed = [
        wrap.func,
        *(node for node in arguments(wrap) if node is not model),
        *(test for test, _ in tests),
    ]
    if part is None or function_of(wrap) is not function_of(builder) or len(tests) > 1:
        return None
    if not all(scopes.means_the_same_at(node, builder) for node in needed) or (
        tests and not isinstance(part, ast.Name)
    ):
        return None
    code: Code = (wrap.func, "(", part, *(f", {text(node)}" for node in extra), ")")
    for test, holds in tests:
        code = (*code, " if ", test, " else ", part) if holds else (part, " if ", test, " else ", *code)
    edits: list[Edit] = [replace(part, *code), _removed(wrap, model)]
    is_safe = not unfit.is_part_registered
    for use in project.fact(wrapper_uses):
        values = project.infer(use)
        if not any(isinstance(value, Made | Instance) and value.call is wrap for value in values):
            continue
        member = parent(use)
        if last_name(member) == "module" and isinstance(member, ast.Attribute):
            if sum(map(project.classes.is_wrapper, values)) > 1:
                return None  # this `.module` is also used for other wrappers
            edits.append(replace(member, use))
        is_safe &= not _changes_checkpoint_keys(member)
    return Fix(tuple(edits), is_safe)


def _removed(wrap: ast.Call, model: ast.expr) -> Edit:
    """Removes the old wrap. For `model = DataParallel(model)` that is the statement, or its whole `if`."""
    if not any(same(target, model) for target in targets_of(wrap)) or isinstance(parent(wrap), ast.IfExp):
        return replace(wrap, model)
    statement = statement_of(wrap)
    outer = parent(statement)
    is_alone = isinstance(outer, ast.If) and block_of(statement) == [statement] and not outer.orelse
    return replace(outer if is_alone and isinstance(outer, ast.If) else statement)


def _changes_checkpoint_keys(member: ast.AST) -> bool:
    """Whether it is a `state_dict` or `load_state_dict` whose keys change when the wrap moves."""
    names = []
    while isinstance(member, ast.Attribute):
        names.append(member.attr)
        member = parent(member)
    return bool(names) and names[-1].endswith("state_dict") and names[:-1] != ["module"]


RULE = Rule(
    name="unfit-wrap",
    group="replication",
    title="Wrap the part of the model that can be replicated",
    finds="""DataParallel around a module whose `forward` stores something that its other methods read
        later, as multi-task optimisers such as RotoGrad do. A class from a package of up to 300
        files is read from your environment.""",
    why="""What `forward` stores is lost with the replica, so the later step finds nothing.
        DistributedDataParallel around such a module runs, but does not synchronise the layers
        that it keeps unregistered.""",
    error="AttributeError: 'NoneType' object has no attribute 'backward'",
    remedy="""The wrap moves to the constructor's argument that takes the batch, and `.module` is
        dropped where the model is used. The class stays as it is. The fix is unsafe if checkpoint
        keys change with it.""",
    example=Example(
        """
        from torch import nn

        class Balanced(nn.Module):
            def __init__(self, backbone):
                super().__init__()
                self.hidden = [backbone]

            def forward(self, x):
                self.features = self.hidden[0](x)
                return self.features.detach().requires_grad_()

            def backward(self, gradient):
                self.features.backward(gradient / gradient.norm())

        model = nn.DataParallel(Balanced(nn.Linear(4, 2)))
        step = model.module.backward
        """,
        """
        from torch import nn

        class Balanced(nn.Module):
            def __init__(self, backbone):
                super().__init__()
                self.hidden = [backbone]

            def forward(self, x):
                self.features = self.hidden[0](x)
                return self.features.detach().requires_grad_()

            def backward(self, gradient):
                self.features.backward(gradient / gradient.norm())

        model = Balanced(nn.DataParallel(nn.Linear(4, 2)))
        step = model.backward
        """,
    ),
    find=find,
)
