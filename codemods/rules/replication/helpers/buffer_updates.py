"""The fix for a buffer that `forward` reassigns: `self.mean = new` becomes `self.mean.copy_(new)`."""

import ast

from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.torch_api import words
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.lost_state import computed_from
from codemods.analysis.source.syntax import (
    ancestors,
    argument,
    assigned_value,
    conditions,
    is_constant,
    is_load,
    last_name,
    parent,
    string,
    text,
    within,
)
from codemods.editing.edits import Edit, Fix, fix, replace

_KEEP_THE_SHAPE = words("add clamp clone detach lerp max maximum min minimum mul where")


def updated_in_place(attribute: Attribute) -> Fix | None:
    """Always unsafe: an earlier graph may need the old values, and no gradient flows through the buffer."""
    classes = attribute.project.classes
    calls = classes.registrations(classes.family(attribute.cls), "register_buffer")
    values = [
        argument(call, 1, "tensor") for call in calls if string(argument(call, 0, "name")) == attribute.name
    ]
    stores = [
        it for it in attribute.on_replica if not is_load(it) and not isinstance(parent(it), ast.AugAssign)
    ]
    if (
        not values
        or any(is_constant(it, None) for it in values)
        or not any(_is_update(attribute, it) or _is_for_training(it) for it in stores)
    ):
        return None
    edits: list[Edit] = []
    for store in stores:
        statement, value = parent(store), assigned_value(store)
        if not isinstance(statement, ast.Assign) or statement.targets != [store] or value is None:
            return None
        if _mentions(attribute, value) and not _is_update(attribute, store):
            return None  # it may grow, as a queue does
        is_detached = _is_under_no_grad(store) or text(value).endswith(".detach()")
        edits.append(replace(statement, text(store), ".copy_(", value, ".detach()" * (not is_detached), ")"))
    return fix(*edits, safe=False)


def _is_for_training(store: ast.Attribute) -> bool:
    return any(holds and last_name(test) == "training" for test, holds in conditions(store))


def _mentions(attribute: Attribute, node: ast.expr) -> bool:
    return any(
        it in attribute.accesses
        for part in (node, *computed_from(node))
        for it in within(part, ast.Attribute)
    )


def _is_update(attribute: Attribute, store: ast.Attribute) -> bool:
    """Whether the new value is computed from the old one, element by element."""
    parts = reachable(filter(None, [assigned_value(store)]), _elementwise_operands)
    return any(part in attribute.accesses for part in parts)


def _elementwise_operands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.Name():
            return list(computed_from(node))
        case ast.BinOp(left=left, right=right) if not isinstance(node.op, ast.MatMult):
            return [left, right]
        case ast.Call(func=ast.Attribute(attr=name, value=owner), args=given) if name in _KEEP_THE_SHAPE:
            return [owner, *given]
    return []


def _is_under_no_grad(node: ast.AST) -> bool:
    """Stricter than `is_without_gradients`, which also accepts `set_grad_enabled(flag)`."""
    outers = list(ancestors(node))
    managers = [item.context_expr for it in outers if isinstance(it, ast.With) for item in it.items]
    managers += [decorator for it in outers for decorator in getattr(it, "decorator_list", ())]
    return any(last_name(getattr(it, "func", it)) == "no_grad" for it in managers)
