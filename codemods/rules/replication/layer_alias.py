from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault
from codemods.rules.replication.helpers.layer_holders import can_be_copied, layers_in_objects
from codemods.rules.replication.helpers.registration import holds_only_registered
from codemods.rules.replication.helpers.replicated import DECLARED, REMEDY, declare


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "layer alias"):
        found = declare(attribute, registers_later=not holds_only_registered(attribute))
        found = None if layers_in_objects(attribute) and not can_be_copied(attribute) else found
        message = (
            f"`self.{attribute.name}` refers to the original module's layers, so a replica calls layers on "
            "the first GPU"
        )
        remedy = DECLARED if found else "call them through the attribute that registers them"
        yield Diagnosis(attribute.place, f"{message}; {remedy}", found)


RULE = Rule(
    name="layer-alias",
    group="replication",
    title="Call layers through the replica, not through an alias",
    finds="""A plain list or dict, with any keys, of layers that are also registered: as attributes, in a
        `ModuleList`, or through `add_module` or `setattr`. Plain objects that hold such layers, like the
        nodes of a graph, count too. Layers with no parameters or buffers are left alone.""",
    why="""A replica gets its own layers, but shares the container with the original. So `forward`
        calls the layers on the first GPU.""",
    error=DEVICE_MISMATCH,
    remedy=f"{REMEDY} A `ModuleDict` would reject tuple keys and add checkpoint keys.",
    example=Example(
        """
        from torch import nn

        class Decoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = {("up", level): nn.Linear(4, 4) for level in range(2)}
                self.layers = nn.ModuleList(self.table.values())

            def forward(self, x):
                return self.table["up", 1](self.table["up", 0](x))
        """,
        """
        from torch import nn
        import ddp_support as ddp

        class Decoder(nn.Module):
            table = ddp.Replicated()

            def __init__(self):
                super().__init__()
                self.table = {("up", level): nn.Linear(4, 4) for level in range(2)}
                self.layers = nn.ModuleList(self.table.values())
                ddp.refresh(self, "table")

            def forward(self, x):
                return self.table["up", 1](self.table["up", 0](x))
        """,
    ),
    find=find,
)
