"""Recognises code that only runs for a model without a wrapper.

if isinstance(net, nn.DataParallel): state = net.module.state_dict()
else: state = net.state_dict()    # this `net` is not wrapped
"""

import ast

from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    conditions,
    exits_before,
    function_of,
    module_of,
    same,
    start,
    within,
)

_WRAPPER_WORDS = ("DataParallel", "DDP", "'module'")


def is_unwrapped(model: ast.Name | ast.Attribute) -> bool:
    """Whether this read never sees a wrapper, because another branch handles that case."""
    own = conditions(model)
    if any(not holds and _asks_for_wrapper(test, model) for test, holds in own):
        return True
    members = module_of(model).attributes.get("module", ())
    inner = [node for node in members if function_of(node) is function_of(model) and same(node.value, model)]
    if not inner:
        return False
    if any((test, not holds) in own for node in inner for test, holds in conditions(node)):
        return True
    bindings = scopes.bindings(model)
    if any(assigned_value(binding) in inner and start(binding) < start(model) for binding in bindings):
        return True
    return any(node in within(branch, ast.Attribute) for branch in exits_before(model) for node in inner)


def _asks_for_wrapper(test: ast.expr, model: ast.expr) -> bool:
    match test:
        case ast.Call(func=ast.Name(id="isinstance" | "hasattr"), args=[asked, kind]):
            return same(asked, model) and any(word in ast.unparse(kind) for word in _WRAPPER_WORDS)
    return False
