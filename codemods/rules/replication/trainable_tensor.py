import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.source.syntax import assigned_value, text
from codemods.editing.edits import Fix, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "trainable"):
        message = (
            f"`self.{attribute.name}` holds a tensor that requires gradients but is not a parameter, so it "
            "stays on one device"
        )
        if found := _kept_as_parameter(attribute):
            remedy = "the fix moves the data before it becomes a Parameter, so it is trained and saved"
        else:
            remedy = "make it an `nn.Parameter`, or move it where `forward` uses it, with `.to(x.device)`"
        yield Diagnosis(attribute.place, f"{message}; {remedy}", found)


def _kept_as_parameter(attribute: Attribute) -> Fix | None:
    """Rewrites `nn.Parameter(x).cuda()`, which returns a plain tensor, to `nn.Parameter(x.cuda())`."""
    match moved := assigned_value(attribute.place):
        case ast.Call(
            func=ast.Attribute(attr="cuda" | "to", value=ast.Call(args=[data, *_]) as maker) as method
        ):
            if "torch.nn.Parameter" in attribute.project.names(maker.func):
                given = ", ".join(map(text, (*moved.args, *moved.keywords)))
                return fix(replace(moved, maker), replace(data, data, f".{method.attr}({given})"), safe=False)
    return None


RULE = Rule(
    name="trainable-tensor",
    group="replication",
    title="Keep a moved Parameter a parameter",
    finds="""A tensor that requires gradients, in a plain attribute or container that `forward` uses:
        architecture weights with an optimizer of their own, or `nn.Parameter(x).cuda()`, which is
        a plain tensor again.""",
    why="It is not a parameter, so a replica shares it with the original, and it stays on the first GPU.",
    error=DEVICE_MISMATCH,
    remedy="""Such tensors are often kept out of `parameters()` on purpose, and a buffer would cut them
        off from their optimizer, so they are reported. `self.alpha.to(x.device)` in `forward`
        keeps the gradient. For `nn.Parameter(x).cuda()` there is an unsafe fix: the parameter is
        then trained and saved.""",
    example=Example(
        """
        import torch

        class Gain(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.ones(4)).cuda()

            def forward(self, x):
                return x * self.gain
        """,
        """
        import torch

        class Gain(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.ones(4).cuda())

            def forward(self, x):
                return x * self.gain
        """,
    ),
    find=find,
)
