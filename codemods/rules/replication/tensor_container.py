from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault
from codemods.rules.replication.helpers.buffers import buffer_or_move
from codemods.rules.replication.helpers.container_buffers import as_buffers_and_property
from codemods.rules.replication.helpers.replicated import declare


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "tensors"):
        message = f"the tensors in `self.{attribute.name}` stay on one device when the module is replicated"
        remedy = "the fix makes them non-persistent buffers"
        yield buffer_or_move(
            attribute, message, remedy, as_buffers_and_property(attribute) or declare(attribute)
        )


RULE = Rule(
    name="tensor-container",
    group="replication",
    title="Register the tensors in lists and dicts as buffers",
    finds="""Tensors in a plain list, tuple or dict of a module, at any depth and however it is filled,
        that `forward` combines with its inputs or weights.""",
    why="""A replica gets its own parameters and buffers, but shares every other attribute with the
        original. So these tensors stay on the first GPU, or on the CPU.""",
    error=DEVICE_MISMATCH,
    remedy="""Each tensor becomes a non-persistent buffer, so checkpoints keep their keys. A flat list, tuple
        or dict that only `__init__` builds gets `register_buffer` calls and a property.

        Any other container is declared `Replicated`, and so is every container in a project that pickles
        whole models. It stays a real list or dict, so reassignment, changes in place and a hand-written
        `cuda()` work as before. A method that adds to it in place ends with `ddp.refresh`; call that too if
        you add tensors from elsewhere. Where buffers could change results, the tensors are moved where they
        are used, as in [tensor-attribute](tensor-attribute.md).""",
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

        class Blur(torch.nn.Module):
            def __init__(self):
                super().__init__()
                kernels = [torch.ones(1, 1, n) / n for n in (3, 5)]
                self.kernels_count = len(kernels)
                for index, tensor in enumerate(kernels):
                    self.register_buffer(f"kernels_{index}", tensor, persistent=False)

            @property
            def kernels(self):
                return [getattr(self, f"kernels_{index}") for index in range(self.kernels_count)]

            def forward(self, x):
                return [torch.conv1d(x, kernel) for kernel in self.kernels]
        """,
    ),
    find=find,
)
