import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.classes import class_around, self_name
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, one
from codemods.analysis.pytorch.inherited_attributes import inherited
from codemods.analysis.pytorch.lost_state import may_be_replicated
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.wrappers import outer_classes
from codemods.analysis.source.syntax import first_statement, is_load, last_name, string, within
from codemods.editing.edits import Fix, Insert, Support, fix, quoted
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.captures import captured_by, owners_of_shared_layers


def find(project: Project) -> Iterator[Diagnosis]:
    for child, name, place, owners in _references(project):
        for owner in sorted(owners.difference(project.classes.family(child)), key=lambda cls: cls.name):
            if owner in project.fact(outer_classes) or _is_linked(project, owner, name):
                continue
            message = (
                f"`{name}` refers to the original {owner.name}, so a replica computes with the first GPU's "
                "weights"
            )
            if found := _linked(project, owner, child, name):
                yield Diagnosis(
                    place, f"{message}; the fix points it at the replica when `forward` starts", found
                )
            elif may_be_replicated(project, owner):
                yield Diagnosis(place, f"{message}; pass what it needs as an argument of `forward`")


def _references(project: Project) -> Iterator[tuple[ast.ClassDef, str, ast.AST, set[ast.ClassDef]]]:
    """Each attribute that refers to a parent module, as its class, name, place and parents."""
    for attribute in project.fact(inherited):
        if owners := captured_by(attribute) | owners_of_shared_layers(attribute):
            parts = project.fact(Registry).below(one(Instance(attribute.cls)))
            yield (
                attribute.cls,
                attribute.name,
                attribute.place,
                owners - {p.cls for p in parts if isinstance(p, Instance)},
            )
    for child in project.classes.modules:
        for name, place, value in _hidden_stores(child):
            reads = filter(is_load, project.classes.accesses(child, name))
            if any(map(partial(runs_on_replica, project), reads)):
                owners = {v.cls for v in project.infer(value) if isinstance(v, Instance) and v.call is None}
                yield child, name, place, set(filter(project.classes.is_module, owners))


def _hidden_stores(cls: ast.ClassDef) -> Iterator[tuple[str, ast.AST, ast.expr]]:
    """The assignments that bypass `nn.Module.__setattr__`, which would register the parent."""
    for call in within(cls, ast.Call):
        if last_name(call.func) == "__setattr__" and len(call.args) == 3 and (name := string(call.args[1])):
            yield name, call, call.args[2]
    for statement in within(cls, ast.Assign):
        match statement.targets[0]:
            case ast.Subscript(value=ast.Attribute(attr="__dict__"), slice=ast.Constant(value=str(name))):
                yield name, statement, statement.value


def _is_linked(project: Project, owner: ast.ClassDef, name: str) -> bool:
    family = project.classes.family(owner)
    calls = project.calls_to("ddp_support.link_children")
    return any(class_around(call) in family and string(call.args[-1]) == name for call in calls)


def _linked(project: Project, owner: ast.ClassDef, child: ast.ClassDef, name: str) -> Fix | None:
    family, classes = project.classes.family(child), project.classes
    parts = project.fact(Registry).below(one(Instance(owner)))
    if not any(isinstance(part, Instance) and part.cls in family for part in parts):
        return None
    methods = dict.fromkeys(
        m for cls in (owner, *classes.descendants(owner)) for m in classes.methods(cls, "forward")
    )
    edits = [
        Insert(first, (Support("link_children"), f"({self_name(method)}, {quoted(name, method)})"))
        for method in methods
        if (first := first_statement(method))
    ]
    return fix(*edits) if edits else None


RULE = Rule(
    name="parent-reference",
    group="replication",
    title="Point a replica's children at the replica",
    finds="""A layer that reaches the module above it through a list, a weak reference, a bound method
        or a closure, and uses it in `forward`.""",
    why="""A replica of the layer still points at the original parent, whose weights are on the first
        GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""The parent's `forward` starts with `link_children`, which does nothing on the original. A
        layer that the parent does not register is reported.""",
    example=Example(
        """
        from torch import nn

        class Tied(nn.Module):
            def __init__(self, owner):
                super().__init__()
                self.owner = [owner]

            def forward(self, x):
                return x @ self.owner[0].encoder.weight

        class Autoencoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = nn.Linear(4, 2)
                self.decoder = Tied(self)

            def forward(self, x):
                return self.decoder(self.encoder(x))
        """,
        """
        from torch import nn
        import ddp_support as ddp

        class Tied(nn.Module):
            def __init__(self, owner):
                super().__init__()
                self.owner = [owner]

            def forward(self, x):
                return x @ self.owner[0].encoder.weight

        class Autoencoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = nn.Linear(4, 2)
                self.decoder = Tied(self)

            def forward(self, x):
                ddp.link_children(self, "owner")
                return self.decoder(self.encoder(x))
        """,
    ),
    find=find,
)
