import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self, method_around, self_name
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Instance
from codemods.analysis.pytorch.replicas import replica_calls, runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    call_taking,
    is_load,
    last_name,
    module_of,
    parent,
    root_of,
    within,
)
from codemods.editing.edits import AddArgument, Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule

_LISTINGS = ("parameters", "named_parameters", "state_dict")


def find(project: Project) -> Iterator[Diagnosis]:
    yield from _private_reads(project)
    for call in project.fact(replica_calls):
        method = call.func
        if (
            not isinstance(method, ast.Attribute)
            or method.attr not in _LISTINGS
            or project.calls.targets(call)
        ):
            continue
        is_inherited = isinstance(method.value, ast.Call) and last_name(method.value.func) == "super"
        if not is_inherited and not _is_replica(project, method.value, method.attr):
            continue
        message = f"`{method.attr}()` finds no parameters on a replica"
        if _changes_them(project, call) or (method.attr == "state_dict" and call.args):
            yield Diagnosis(call, f"{message}, so changing them here has no effect; do it outside `forward`")
            continue
        owner = self_name(method_around(call)) or "" if is_inherited else method.value
        edits = replace(method, Support(method.attr)), AddArgument(call, (owner,), position=0)
        yield Diagnosis(call, f"{message}; the fix lists the replica's own copies", fix(*edits))


def _private_reads(project: Project) -> Iterator[Diagnosis]:
    for node in project.attributes("_parameters"):
        if (
            is_load(node)
            and runs_on_replica(project, node)
            and "_former_parameters" not in module_of(node).text
        ):
            yield Diagnosis(node, "`_parameters` is empty on a replica; read the parameter as an attribute")


def _is_replica(project: Project, owner: ast.expr, method: str) -> bool:
    values = project.infer(owner)
    if isinstance(owner, ast.Name) and not is_self(owner):
        made_here = (
            v for v in values if (call := getattr(v, "call", None)) and runs_on_replica(project, call)
        )
        values = values.difference(v for v in made_here if isinstance(v, Instance))
    if any(map(project.classes.is_layer, values)):
        return True
    return (
        UNKNOWN in values
        and method != "state_dict"
        and (is_self(root_of(owner)) or isinstance(owner, ast.Name))
    )


def _changes_them(project: Project, call: ast.Call) -> bool:
    """Whether the parameters are frozen, optimised or updated. That cannot work on a replica's copies."""
    node: ast.expr = call
    while (outer := call_taking(node)) is not None:
        if any(
            name.startswith(("torch.optim.", "torch.nn.utils.clip")) for name in project.names(outer.func)
        ):
            return True
        node = outer
    loop = parent(node)
    if not isinstance(loop, ast.For):
        return False
    for use in (use for name in within(loop.target, ast.Name) for use in scopes.uses(name)):
        member = parent(use)
        while isinstance(member, ast.Attribute):
            if not is_load(member) or torch_api.is_in_place(member.attr):
                return True
            member = parent(member)
    return False


RULE = Rule(
    name="replica-parameters",
    group="replication",
    title="List the replica's own parameters in forward",
    finds="""`parameters()`, `named_parameters()` and `state_dict()` in code that `forward` reaches,
        such as MAML's parameter dict or `next(self.parameters()).device`.""",
    why="""A replica holds its copies of the weights as plain attributes, so these methods find nothing. MAML
        then has nothing to adapt, and a penalty over the parameters is silently zero.""",
    error="StopIteration: Caught StopIteration in replica 0 on device 0.",
    remedy="""The functions of the same names in the support file list a replica's copies, through which
        gradients reach the original. Code that freezes, updates or optimises the parameters in
        `forward` is reported, because changes to the copies are lost.""",
    example=Example(
        """
        from torch import nn

        class Recurrent(nn.RNNCell):
            def forward(self, x):
                hidden = next(self.parameters()).new_zeros(len(x), self.hidden_size)
                return super().forward(x, hidden)
        """,
        """
        from torch import nn
        import ddp_support as ddp

        class Recurrent(nn.RNNCell):
            def forward(self, x):
                hidden = next(ddp.parameters(self)).new_zeros(len(x), self.hidden_size)
                return super().forward(x, hidden)
        """,
    ),
    find=find,
)
