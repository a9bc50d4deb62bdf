from collections.abc import Iterator

from codemods.analysis.project import Project
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.buffering import buffered_or_moved
from codemods.rules.replication.declaring import declare
from codemods.rules.replication.holdings import with_fault


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "tensors"):
        message = f"what `self.{attribute.name}` holds stays on one device when the module is replicated"
        remedy = "the fix makes its tensors non-persistent buffers"
        yield buffered_or_moved(attribute, message, remedy, declare(attribute))


RULE = Rule(
    name="tensor-container",
    group="replication",
    title="Register the tensors in lists and dicts as buffers",
    finds="""Tensors in a plain list, tuple or dict of a module, at any depth and however it is filled,
        that `forward` combines with its inputs or weights.""",
    why="""A replica gets its own parameters and buffers, but shares every other attribute with the
        original. So these tensors stay on the first GPU, or on the CPU.""",
    error=DEVICE_MISMATCH,
    remedy="""The class declares the attribute `Replicated`, which registers each tensor as a
        non-persistent buffer. The attribute stays a real list or dict, so indexing, slicing,
        reassignment and a hand-written `cuda()` work as before, and checkpoints keep their keys.
        A method that adds to it in place ends with `ddp.refresh`; call that too if you add
        tensors from elsewhere. Where buffers could change results, the tensors are moved where they are
        used, as in [tensor-attribute](tensor-attribute.md).""",
    example=Example(
        """
        import torch

        class Blur(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.kernels = [torch.ones(1, 1, n) / n for n in (3, 5)]

            def forward(self, x):
                return [torch.conv1d(x, kernel) for kernel in self.kernels]
        """,
        """
        import torch
        import ddp_support as ddp

        class Blur(torch.nn.Module):
            kernels = ddp.Replicated()

            def __init__(self):
                super().__init__()
                self.kernels = [torch.ones(1, 1, n) / n for n in (3, 5)]

            def forward(self, x):
                return [torch.conv1d(x, kernel) for kernel in self.kernels]
        """,
    ),
    find=find,
)
