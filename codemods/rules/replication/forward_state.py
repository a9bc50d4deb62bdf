import ast
from collections.abc import Iterator

from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.device_moves import is_device_aware
from codemods.analysis.pytorch.inherited_attributes import Attribute, all_attributes
from codemods.analysis.pytorch.lost_state import lost_state, may_be_replicated
from codemods.analysis.pytorch.replica_tensors import is_on_replica_device
from codemods.analysis.source.syntax import assigned_value, module_of
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.buffer_updates import updated_in_place
from codemods.rules.replication.helpers.caches import caches, names_a_device


def find(project: Project) -> Iterator[Diagnosis]:
    for state in project.fact(lost_state):
        if may_be_replicated(project, state.cls):
            reader = (
                f"{module_of(state.read).path}:{state.read.lineno}"
                if state.is_read_outside
                else "the next call"
            )
            remedy = (
                "return it from `forward`"
                if state.is_read_outside
                else "keep it in a buffer that is updated in place, or pass it in"
            )
            if found := updated_in_place(state.attribute):
                remedy = "the fix updates the buffer in place, which keeps the first replica's value"
            yield Diagnosis(
                state.store,
                f"`{state.store.attr}` is set on a replica and lost, but {reader} reads it; {remedy}",
                found,
            )
    for attribute in project.fact(all_attributes):
        if (node := _shared_write(attribute)) and may_be_replicated(project, attribute.cls):
            yield Diagnosis(
                node,
                f"all replicas share `{attribute.name}`, so it mixes tensors from several GPUs in any order; "
                "make it in `forward`, and return what is needed afterwards",
            )


def _shared_write(attribute: Attribute) -> ast.Attribute | None:
    """Finds where `forward` adds a GPU tensor to a list or dict that all replicas share."""
    stores = [node for node in attribute.on_replica if isinstance(node.ctx, ast.Store)]
    if not attribute.stores or any(assigned_value(store) for store in stores):
        return None
    for node in attribute.on_replica:
        match change := mutation(node):
            case ast.Call(args=[*_, item]) if not is_device_aware(node):
                pass
            case ast.Subscript(slice=key) if not names_a_device(key) and (value := assigned_value(change)):
                item = value
            case _:
                continue
        if node in attribute.mutations and is_on_replica_device(attribute.project, item):
            return None if any(it.slot is change for it in attribute.project.fact(caches)) else node
    return None


RULE = Rule(
    name="forward-state",
    group="replication",
    title="Keep the state that a replica loses",
    finds="""An attribute that `forward` sets and that is read afterwards, by other code or by the next
        call; and a list or dict that all replicas fill. In a project that wraps its models, only
        classes that a wrapper can hold are reported.""",
    why="""A replica is discarded after each call, with every attribute that was set on it. A counter stays at
        zero, and a loss that reads stored activations gets none, or those of an earlier call. A list or dict
        is shared instead, and mixes the replicas' tensors.""",
    error="AttributeError: 'NoneType' object has no attribute 'backward'",
    remedy="""A buffer that is computed from its old value is updated with `copy_`, so the first replica's
        value stays, as BatchNorm's does. That is unsafe: no gradient flows through it, and a backward pass
        that needs the old value fails. Other state has no automatic fix, because that changes the module's
        interface. Return the value from `forward`, or keep it in a buffer.
        [unfit-wrap](unfit-wrap.md) moves the wrap where that is enough.""",
    example=Example(
        """
        from torch import nn

        class Sparse(nn.Linear):
            def forward(self, x):
                self.activations = super().forward(x)
                return self.activations

            def penalty(self):
                return self.activations.abs().mean()
        """
    ),
    find=find,
)
