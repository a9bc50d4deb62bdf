"""Recognises code that already moves its tensors to the right device.

if x.is_cuda:
    self.mask = self.mask.to(x.device)
"""

import ast
import re

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import assigned_value, call_of, conditions, last_name, parent, targets_of

_ABOUT_DEVICES = re.compile(r"cuda|gpu|device", re.IGNORECASE)


def changes_default_device(project: Project) -> bool:
    """Whether tensors that are made without a device may land on the current GPU."""
    return any(project.calls_to("torch.set_default_tensor_type", "torch.set_default_device"))


def is_device_aware(node: ast.AST) -> bool:
    """Whether a node stands under an `if` that tests a device."""
    return any(_ABOUT_DEVICES.search(ast.unparse(test)) for test, _ in conditions(node))


def stores_moved_tensor(store: ast.expr) -> bool:
    """Whether an assignment stores the result of `.to(...)`, `.cuda()` or their like."""
    match value := assigned_value(store):
        case ast.ListComp(elt=value) | ast.DictComp(value=value):
            pass
    return isinstance(value, ast.Call) and torch_api.moves(last_name(value.func), value)


def is_moved_back(read: ast.expr) -> bool:
    """Whether this is the read in `x = x.to(...)`, which usually stands under `if use_cuda:`."""
    node, moved = read, False
    while isinstance(member := parent(node), ast.Attribute) and (call := call_of(member)):
        node, moved = call, moved or torch_api.moves(member.attr, call)
    return moved and ast.unparse(read) in map(ast.unparse, targets_of(node))
