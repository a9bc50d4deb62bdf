import ast
from collections.abc import Iterator

from codemods.analysis.inference.classes import method_around, own_attribute, self_name
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Container
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import assigned_value, conditions, targets_of
from codemods.editing.edits import Fix, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault
from codemods.rules.replication.helpers.registration import holds_only_registered
from codemods.rules.replication.helpers.replicated import DECLARED, REMEDY, declare

_MAX_REBUILT_ITEMS = 4
_MAX_REBUILT_USES = 3


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "parameter alias"):
        stores = [s for s in attribute.stores if any(isinstance(v, Container) for v in project.infer(s))]
        facts = _flags(attribute, stores[0]) if len(stores) == 1 else {}
        reads = [read for read in attribute.reads if not _contradict(facts, _flags(attribute, read))]
        if not reads:
            continue
        message = (
            f"`self.{attribute.name}` refers to the original module's tensors, which are on the first GPU"
        )
        if len(stores) == 1 and (found := _rebuilt(attribute, stores[0], reads)):
            yield Diagnosis(stores[0], f"{message}; the fix builds it where it is used", found)
        elif found := declare(attribute, registers_later=not holds_only_registered(attribute)):
            yield Diagnosis(stores[0], f"{message}; {DECLARED}", found)
        else:
            yield Diagnosis(attribute.place, f"{message}; build it in `forward`")


def _flags(attribute: Attribute, node: ast.AST) -> dict[str, bool]:
    """The value that each flag, such as `self.separable`, must have for a node to run.

    Only flags that are assigned once count.
    """
    classes = attribute.project.classes
    found: dict[str, bool] = {}
    for test, holds in conditions(node):
        names = [own_attribute(test)]
        match scopes.bindings(test) if isinstance(test, ast.Name) else None:
            case [ast.arg() as parameter]:
                names += [own_attribute(copy) for use in scopes.uses(parameter) for copy in targets_of(use)]
        family = classes.family(attribute.cls)
        found |= {name: holds for name in names if name and len(classes.stores(family, name)) == 1}
    return found


def _contradict(first: dict[str, bool], second: dict[str, bool]) -> bool:
    return any(second.get(name, holds) != holds for name, holds in first.items())


def _rebuilt(attribute: Attribute, store: ast.Attribute, reads: list[ast.Attribute]) -> Fix | None:
    """The fix that writes a short `(self.a, self.b)` out at each read."""
    classes, value = attribute.project.classes, assigned_value(store)
    if (
        not isinstance(value, ast.Tuple | ast.List)
        or attribute.mutations
        or not all(map(own_attribute, reads))
    ):
        return None
    names = [own_attribute(item) or "" for item in value.elts]
    if not all(names) or len(names) > _MAX_REBUILT_ITEMS or len(reads) > _MAX_REBUILT_USES:
        return None
    family = classes.family(attribute.cls)
    if any(len(classes.stores(family, name)) > 1 for name in names):
        return None  # the tuple may hold an older value than the attribute
    others = [_flags(attribute, other) for other in attribute.stores if other is not store]
    if others and not all(_contradict(other, _flags(attribute, read)) for other in others for read in reads):
        return None
    edits = []
    for read in reads:
        items = ", ".join(f"{self_name(method_around(read))}.{name}" for name in names)
        code = f"[{items}]" if isinstance(value, ast.List) else f"({items}{',' * (len(names) == 1)})"
        edits.append(replace(read, code))
    return fix(*edits)


RULE = Rule(
    name="parameter-alias",
    group="replication",
    title="Read parameters through the replica, not through an alias",
    finds="""A plain tuple, list or dict of parameters or buffers that are registered already, such as
        MAML's `dict(self.named_parameters())` cached in `__init__`.""",
    why="""A replica gets its own parameters, but shares the container with the original. So
        `forward` computes with the first GPU's tensors.""",
    error=DEVICE_MISMATCH,
    remedy=f"""A short tuple of attributes is built where it is used. Otherwise: {REMEDY}""",
    example=Example(
        """
        import torch

        class Bands(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.low = torch.nn.Parameter(torch.randn(4, 2))
                self.high = torch.nn.Parameter(torch.randn(4, 2))
                self.bank = (self.low, self.high)

            def forward(self, x):
                return [x @ band for band in self.bank]
        """,
        """
        import torch

        class Bands(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.low = torch.nn.Parameter(torch.randn(4, 2))
                self.high = torch.nn.Parameter(torch.randn(4, 2))
                self.bank = (self.low, self.high)

            def forward(self, x):
                return [x @ band for band in (self.low, self.high)]
        """,
    ),
    find=find,
)
