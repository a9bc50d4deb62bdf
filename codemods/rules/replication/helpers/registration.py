"""Decides from the syntax whether the items of a container are also registered with the module.

Inference cannot decide this, since it does not distinguish the layers that one factory function creates.
"""

import ast
from collections.abc import Sequence

from codemods.analysis.inference.classes import is_self, own_attribute
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.values import Container, Values, one
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.registry import REGISTERING
from codemods.analysis.pytorch.replica_tensors import REARRANGING
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import ancestors, assigned_value, last_name, root_of, targets_of

_LISTINGS = ("parameters", "buffers", "children", "modules", "values", "items", "submodule")
_REGISTERS = (*REGISTERING, "ModuleList", "ModuleDict", "Sequential", "ParameterList", "ParameterDict")


def _makers(attribute: Attribute) -> list[ast.expr]:
    """The expressions that create an attribute's containers, including nested ones."""

    def containers(values: Values) -> list[Container]:
        return [value for value in values if isinstance(value, Container)]

    item = attribute.project.containers.item
    return [
        it.node for it in reachable(containers(attribute.values), lambda it: containers(item(one(it), None)))
    ]


def written_items(attribute: Attribute) -> list[ast.expr]:
    """The expressions that fill an attribute's containers."""
    makers, contents = _makers(attribute), attribute.project.containers.contents
    nodes = (node for maker in makers for group in contents(maker) for node in group)
    items = (assigned_value(node) or node if isinstance(node, ast.Subscript) else node for node in nodes)
    return [item for item in items if item not in makers]


def holds_only_registered(attribute: Attribute) -> bool:
    """Whether every item is taken from `self`, and so is registered already."""
    items = written_items(attribute)
    return bool(items) and all(map(_is_member, items))


def _is_member(node: ast.AST) -> bool:
    return any(map(is_self, reachable([node], lambda it: filter(None, _taken_from(it)))))


def _taken_from(node: ast.AST) -> Sequence[ast.AST | None]:
    """The expressions that a value is taken from or collected from. Other calls create new values."""
    match node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return items
        case ast.GeneratorExp(elt=item) | ast.ListComp(elt=item):
            return [item]
        case ast.DictComp(value=item) | ast.Attribute(value=item) | ast.Subscript(value=item):
            return [item]
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.Call(func=function, args=given) if last_name(function) in (
            *REARRANGING,
            "getattr",
            "filter",
        ):
            return given[:1] if last_name(function) == "getattr" else given
        case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method.endswith(_LISTINGS):
            return [owner]
        case ast.Name():
            return [*map(_source, scopes.bindings(node))]
    return []


def _source(binding: ast.AST) -> ast.expr | None:
    loop = next((outer for outer in ancestors(binding) if not isinstance(outer, ast.Tuple)), None)
    return loop.iter if isinstance(loop, ast.For | ast.comprehension) else assigned_value(binding)


def holds_registered(attribute: Attribute) -> bool:
    """Whether an item comes from `self`, or an item or the container is registered somewhere."""
    containers, items = attribute.project.containers, written_items(attribute)
    if any(map(_is_member, items)):
        return True
    names = (
        root
        for item in items
        if isinstance(root := root_of(item), ast.Name) and not isinstance(item, ast.Call)
    )
    variables = (b for name in names for b in scopes.bindings(name) if isinstance(b, ast.Name | ast.arg))
    uses = [use for variable in variables for use in scopes.uses(variable)]
    if any(own_attribute(target) not in (None, attribute.name) for use in uses for target in targets_of(use)):
        return True
    mentions = [
        *attribute.accesses,
        *uses,
        *(use for maker in _makers(attribute) for use in containers.references(maker)),
    ]
    mentions += [use for mention in mentions for use in _loop_uses(mention)]
    calls = (outer for node in mentions for outer in ancestors(node) if isinstance(outer, ast.Call))
    return any(last_name(call.func) in _REGISTERS or _fills_a_layer(attribute, call) for call in calls)


def _loop_uses(node: ast.expr) -> list[ast.Name]:
    """The reads of the variables of a loop over this expression."""
    loop = next((outer for outer in ancestors(node) if not isinstance(outer, ast.expr)), None)
    variables = ast.walk(loop.target) if isinstance(loop, ast.For | ast.comprehension) else ()
    return [use for name in variables if isinstance(name, ast.Name) for use in scopes.uses(name)]


def _fills_a_layer(attribute: Attribute, call: ast.Call) -> bool:
    project = attribute.project
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in (
        "append",
        "extend",
        "update",
        "insert",
    ):
        return False
    return any(map(project.classes.is_layer, project.infer(call.func.value)))
