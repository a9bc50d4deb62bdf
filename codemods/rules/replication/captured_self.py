import ast
from collections.abc import Iterator

from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.inherited_attributes import Attribute, inherited
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.wrappers import outer_classes
from codemods.analysis.source.syntax import assigned_value, root_of
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.captures import captured_by
from codemods.rules.replication.helpers.replicated import DECLARED, REMEDY, declare, is_declared


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in project.fact(inherited):
        if is_declared(attribute) or attribute.cls in project.fact(outer_classes):
            continue
        if captured_by(attribute).intersection(project.classes.family(attribute.cls)) or _is_method_of_layer(
            attribute
        ):
            found = declare(attribute, registers_later=_closes_over_locals(attribute))
            message = (
                f"`self.{attribute.name}` is bound to the original module, so a replica computes with "
                "the first GPU's weights"
            )
            yield Diagnosis(
                attribute.place,
                f"{message}; {DECLARED if found else 'choose the method in `forward`'}",
                found,
            )


def _is_method_of_layer(attribute: Attribute) -> bool:
    """Whether it is a bound method of a child layer, as in `self.encode = self.encoder.forward`."""
    project = attribute.project
    for value in map(assigned_value, attribute.stores):
        if isinstance(value, ast.Attribute) and is_self(root_of(value.value)) and not is_self(value.value):
            is_method = value.attr in ("forward", "__call__") or bool(
                attribute.flow.calls and project.calls.targets(attribute.flow.calls[0])
            )
            is_layer = any(map(project.classes.is_layer, project.infer(value)))
            if (
                is_method
                and not is_layer
                and any(map(project.fact(Registry).has_weights, project.infer(value.value)))
            ):
                return True
    return False


def _closes_over_locals(attribute: Attribute) -> bool:
    """Whether it may refer to a layer in a local variable, which may be registered only later."""
    project = attribute.project
    nodes = (node for value in map(assigned_value, attribute.stores) if value for node in ast.walk(value))
    names = [node for node in nodes if isinstance(node, ast.Name) and not is_self(node)]
    return any(map(project.classes.is_layer, project.inference.union(names))) or any(
        isinstance(assigned_value(store), ast.Name) for store in attribute.stores
    )


RULE = Rule(
    name="captured-self",
    group="replication",
    title="Bind stored methods and closures to the replica",
    finds="""A bound method, lambda, `partial` or proxy object that `__init__` stores, and through
        which `forward` reaches the module's weights. Functions that use no weights are left
        alone.""",
    why="""It keeps the `self` that it was created with. On a replica that is still the original module, whose
        weights are on the first GPU.""",
    error=DEVICE_MISMATCH,
    remedy=REMEDY,
    example=Example(
        """
        from torch import nn

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(4, 4)
                self.branch = lambda x: self.linear(x).relu()

            def forward(self, x):
                return x + self.branch(x)
        """,
        """
        from torch import nn
        import ddp_support as ddp

        class Block(nn.Module):
            branch = ddp.Replicated()

            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(4, 4)
                self.branch = lambda x: self.linear(x).relu()

            def forward(self, x):
                return x + self.branch(x)
        """,
    ),
    find=find,
)
