"""Which assignments a name can refer to, within one file.

x = 1           # not among the `bindings` of the last `x`: it is always overwritten
x = f(); use(x)
"""

import ast
from collections.abc import Sequence
from typing import Any

from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    Callable,
    Comprehension,
    Def,
    Loop,
    ancestors,
    argument,
    block_of,
    function_of,
    inside,
    is_load,
    module_of,
    parent,
    start,
    statement_of,
)

Binding = ast.Name | ast.arg | ast.alias | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_SCOPES = {ast.Module, ast.ClassDef, *Callable.__args__, *Comprehension.__args__}


def scope_of(node: Any) -> ast.AST:
    """The module, class, function or comprehension in which a node is evaluated."""
    below = None
    while True:
        outer: ast.AST = node.parent
        if type(outer) in _SCOPES and (isinstance(node, ast.stmt) or not _is_header(outer, node, below)):
            return outer
        below, node = node, outer


def _is_header(scope: Any, child: ast.AST, grandchild: ast.AST | None) -> bool:
    """Whether a part of a definition is evaluated in the enclosing scope, as defaults and bases are."""
    if isinstance(scope, Comprehension):
        return grandchild is scope.generators[0].iter
    if isinstance(child, ast.arguments):
        return not isinstance(grandchild, ast.arg)
    return child is not scope.body


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@per_file
def _declarations(module: Module) -> dict[str, list[Binding]]:
    found: dict[str, list[Binding]] = {}
    for parameter in module.unordered(ast.arg):
        found.setdefault(parameter.arg, []).append(parameter)
    for alias in module.nodes(ast.alias):
        found.setdefault(bound_name(alias), []).append(alias)
    for kind in (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef):
        definitions: list[Any] = module.nodes(kind)
        for definition in definitions:
            found.setdefault(definition.name, []).append(definition)
    return found


@per_file
def _sharing_statements(module: Module) -> list[ast.Global | ast.Nonlocal]:
    return [*module.nodes(ast.Global), *module.nodes(ast.Nonlocal)]


def may_bind(module: Module) -> set[str]:
    """A cheap superset of the names that a file binds."""
    return {*_declarations(module), *module.names}


def bindings_by_scope(module: Module, name: str) -> dict[ast.AST, list[Binding]]:
    """Everything that binds a name in a file, grouped by the scope that owns the variable."""
    key = ("bindings", name)
    owners: dict[ast.AST, list[Binding]] | None = module.memo.get(key)
    if owners is None:
        owners = module.memo[key] = {}
        found = [*_declarations(module).get(name, ())]
        found += [node for node in module.names.get(name, ()) if type(node.ctx) is ast.Store]
        for binding in sorted(found, key=start) if len(found) > 1 else found:
            owners.setdefault(scope_of(binding), []).append(binding)
        for statement in _sharing_statements(module):
            if name in statement.names and (moved := owners.pop(scope := scope_of(statement), None)):
                above = (outer for outer in ancestors(scope) if outer in owners)
                owner = module.tree if isinstance(statement, ast.Global) else next(above, module.tree)
                owners.setdefault(owner, []).extend(moved)
    return owners


def bindings(use: ast.AST | None, place: ast.AST | None = None) -> list[Binding]:
    """The assignments that a name can refer to, or could at `place`. Empty for any other node."""
    if not isinstance(use, ast.Name):
        return []
    module = module_of(use)
    if place is not None:
        return _bindings(module, use.id, place)
    found: list[Binding] | None = module.memo.get(use)
    if found is None:
        found = module.memo[use] = _bindings(module, use.id, use)
    return found


def _bindings(module: Module, name: str, place: ast.AST) -> list[Binding]:
    owners = bindings_by_scope(module, name)
    if not owners:
        return []
    if len(owners) == 1 and len(only := owners.get(module.tree, [])) == 1:
        return only
    scope, runs_in_place = scope_of(place), True
    while scope not in owners:
        if isinstance(scope, ast.Module):
            return []
        runs_in_place &= not isinstance(scope, Callable)
        scope = scope_of(scope)
        while isinstance(scope, ast.ClassDef):  # a method does not see the names of its class
            scope = scope_of(scope)
    candidates = owners[scope]
    if len(candidates) == 1 or isinstance(scope, Comprehension | ast.Lambda):
        return candidates
    key = ("local", name, scope)
    if key not in module.memo:
        local = [node for node in candidates if scope_of(node) is scope and not isinstance(node, ast.arg)]
        module.memo[key] = local, _stores_by_statement(local)
    local, below = module.memo[key]
    found, certain = _reaching(place, below, scope) if runs_in_place else (local, False)
    rest = [node for node in candidates if node not in local and not (certain and isinstance(node, ast.arg))]
    return [*found, *rest]


def reaching(use: ast.AST | None, stores: Sequence[Any], scope: Any) -> tuple[list[Any], bool]:
    """The stores that can be the last to run before `use`, and whether one of them surely has run.

    A `use` of None stands for the end of the scope.
    """
    return _reaching(use, _stores_by_statement(stores), scope)


def _stores_by_statement(stores: Sequence[Any]) -> dict[ast.AST, list[Any]]:
    """For each statement or block, the stores inside it."""
    below: dict[ast.AST, list[Any]] = {}
    for store in stores:
        outer: Any = statement_of(store)
        while outer is not None:
            below.setdefault(outer, []).append(store)
            outer = outer.parent
    return below


def _reaching(use: ast.AST | None, below: dict[ast.AST, list[Any]], scope: Any) -> tuple[list[Any], bool]:
    found: list[Any] = []

    def scan(block: Sequence[ast.stmt]) -> bool:
        for statement in reversed(block):
            if statement not in below:
                continue
            if own := [store for store in below[statement] if statement_of(store) is statement]:
                found.extend(below[statement])
                if not isinstance(statement, Loop) and own:
                    return True
            elif isinstance(statement, ast.If):
                if all([branch(statement.body), branch(statement.orelse)]):
                    return True
            elif isinstance(statement, ast.With):
                if scan(statement.body):
                    return True
            else:
                found.extend(below[statement])
        return False

    def branch(block: Sequence[ast.stmt]) -> bool:
        leaves = bool(block) and isinstance(block[-1], ast.Raise)
        return leaves or scan(block)

    if use is None:
        return found, scan(scope.body)
    node: ast.AST = statement_of(use)
    if isinstance(node, ast.While):
        found.extend(below.get(node, ()))
    while node is not scope:
        outer = parent(node)
        if isinstance(node, ast.stmt):
            block = block_of(node)
            if scan(block[: block.index(node)]):
                return list(dict.fromkeys(found)), True
        if outer in below and outer is not scope:
            header = [store for store in below[outer] if statement_of(store) is outer]
            if header and not isinstance(outer, Def | ast.ClassDef):
                return list(dict.fromkeys([*found, *header])), True
            if isinstance(outer, Loop) or (isinstance(outer, ast.Try) and node not in outer.body):
                found.extend(below[outer])
        node = outer
    return list(dict.fromkeys(found)), False


def uses(binding: ast.Name | ast.arg) -> list[ast.Name]:
    """The places in its file that can read what a binding stored."""
    name = binding.id if isinstance(binding, ast.Name) else binding.arg
    module = module_of(binding)
    key = ("uses", binding)
    if key not in module.memo:
        owner = next(
            (scope for scope, all_ in bindings_by_scope(module, name).items() if binding in all_), None
        )
        reads = (node for node in module.names.get(name, ()) if is_load(node) or _is_augmented(node))
        found = [node for node in reads if owner and inside(node, owner) and binding in bindings(node)]
        module.memo[key] = sorted(found, key=start)
    result: list[ast.Name] = module.memo[key]
    return result


def means_the_same_at(expression: ast.expr, place: ast.AST) -> bool:
    """Whether the variables of an expression are sure to be set at another place, and hold the same."""
    names = (node for node in ast.walk(expression) if isinstance(node, ast.Name))
    return module_of(expression) is module_of(place) and all(
        bindings(name) == bindings(name, place) and _is_set_at(name, place) for name in names
    )


def _is_set_at(name: ast.Name, place: ast.AST) -> bool:
    """Whether a variable is surely set at `place`. One from an enclosing scope is assumed to be."""
    module, scope = module_of(name), scope_of(statement_of(place))
    own = [binding for binding in bindings(name) if scope_of(binding) is scope]
    if not own:
        return True
    if any(isinstance(node.ctx, ast.Del) and scope_of(node) is scope for node in module.names[name.id]):
        return False
    stores = bindings_by_scope(module, name.id).get(scope, [])
    return any(isinstance(store, ast.arg) for store in stores) or reaching(place, stores, scope)[1]


def _is_augmented(node: ast.Name) -> bool:
    return isinstance(parent(node), ast.AugAssign)


def parameters(function: Callable) -> list[ast.arg]:
    """The parameters that can be passed by position."""
    return [*function.args.posonlyargs, *function.args.args]


def argument_for(call: ast.Call, parameter: ast.arg, bound: bool) -> ast.expr | None:
    """What a call passes for a parameter, where that is written out. With `bound`, `self` is implicit."""
    function = function_of(parameter)
    positional = parameters(function)[bound:] if function else []
    return argument(call, positional.index(parameter) if parameter in positional else None, parameter.arg)


def default_of(parameter: ast.arg) -> ast.expr | None:
    signature = parent(parameter)
    assert isinstance(signature, ast.arguments)
    if parameter in signature.kwonlyargs:
        return signature.kw_defaults[signature.kwonlyargs.index(parameter)]
    last_first = reversed([*signature.posonlyargs, *signature.args])
    return dict(zip(last_first, reversed(signature.defaults), strict=False)).get(parameter)
