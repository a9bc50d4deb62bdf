import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.classes import class_around, class_of, is_self, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Plain
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.wrappers import wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Comprehension,
    Def,
    argument,
    assigned_value,
    call_of,
    call_taking,
    conditions,
    function_of,
    inside,
    is_constant,
    last_name,
    parent,
    string,
    text,
    within,
)
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.unwrapping import (
    is_handled,
    is_wrapped_on_one_gpu,
    may_be_wrapped,
    unwrapped,
)

_ONE_LEVEL = ("children", "named_children")
_BY_NAME = ("named_modules", "named_parameters", "named_buffers")
_KEEPERS = ast.Assign | ast.Return | ast.Yield | ast.Dict | Comprehension


def find(project: Project) -> Iterator[Diagnosis]:
    for method in project.attributes(*_ONE_LEVEL, *_BY_NAME):
        call, model = call_of(method), method.value
        if call is None or is_self(model) or isinstance(model, ast.Call) or _is_inner(model):
            continue
        if method.attr in _BY_NAME:
            is_misled = _matches_whole_names(project, call) and not _recurses_itself(project, call)
        else:
            is_misled = _stops_at_wrapper(project, call) or (
                _is_listed(call) and may_be_wrapped(project, model)
            )
        if not is_misled or is_handled(model) or runs_on_replica(project, call):
            continue
        if may_be_wrapped(project, model) or _is_passed_by_users(project, model, set()):
            seen = "only the model itself" if method.attr in _ONE_LEVEL else "names that start with `module.`"
            message = (
                f"if `{text(model)}` is a wrapper, this sees {seen} and silently skips its layers; the fix "
                "unwraps it first"
            )
            renames = method.attr in _BY_NAME and may_be_wrapped(project, model) and _keeps_names(call)
            safe = not renames and not is_wrapped_on_one_gpu(project, model)
            yield Diagnosis(call, message, fix(unwrapped(project, model), safe=safe))


def _is_inner(model: ast.expr) -> bool:
    return isinstance(model, ast.Attribute) and model.attr == "module"


def _through_list(call: ast.Call) -> ast.Call:
    """The `list(...)` around a call, or else the call."""
    outer = call_taking(call)
    return outer if outer and last_name(outer.func) == "list" else call


def _loop_variables(call: ast.Call) -> list[ast.Name]:
    loop = parent(_through_list(call))
    return within(loop.target, ast.Name) if isinstance(loop, ast.For | ast.comprehension) else []


def _is_listed(call: ast.Call) -> bool:
    """Whether the children are picked by position."""
    outer = call_taking(call)
    is_looped_over = bool(_loop_variables(call))
    return outer is not None and last_name(outer.func) in ("list", "enumerate") and not is_looped_over


def _stops_at_wrapper(project: Project, call: ast.Call) -> bool:
    """Whether a loop tests each child, and does not always recurse into it."""
    uses = [use for variable in _loop_variables(call) for use in scopes.uses(variable)]
    for use in uses:
        deeper = call_taking(use)
        targets = project.calls.targets(deeper) if deeper else []
        recurses = any(target.node is function_of(call) for target in targets)
        if recurses or last_name(parent(use)) in (*_ONE_LEVEL, *_BY_NAME, "modules", "apply"):
            tests = [test for test, holds in conditions(use) if holds and any(inside(u, test) for u in uses)]
            if all(re.search("children|_modules", text(test)) for test in tests):
                return False
    return any(map(_is_tested, uses))


def _recurses_itself(project: Project, call: ast.Call) -> bool:
    """Whether a function recurses with `recurse=False`.

    It passes through a wrapper by itself, and after unwrapping would visit the model twice.
    """
    function = function_of(call)
    if function is None or not is_constant(argument(call, 1, "recurse"), False):
        return False
    return any(inside(caller, function) for caller, _ in project.calls.callers(function))


def _is_tested(use: ast.expr) -> bool:
    node: ast.AST = use
    while isinstance(outer := parent(node), ast.expr) and not isinstance(outer, ast.IfExp):
        node = outer
    return node is getattr(outer, "test", None) or node in getattr(outer, "ifs", ())


def _name_uses(call: ast.Call) -> list[ast.Name]:
    return [use for variable in _loop_variables(call)[:1] for use in scopes.uses(variable)]


def _keeps_names(call: ast.Call) -> bool:
    """Whether the names are stored or used as keys, and so must match others with the prefix."""
    for use in _name_uses(call):
        node: ast.AST = use
        while isinstance(parent(node), ast.Tuple | ast.List | ast.BinOp | ast.FormattedValue | ast.JoinedStr):
            node = parent(node)
        outer, taker = parent(node), call_taking(node)
        if isinstance(outer, _KEEPERS) or getattr(outer, "slice", None) is node:
            return True
        match taker or outer:
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[keys]) if keys is not node:
                if isinstance(keys, ast.Name | ast.Attribute | ast.Call):
                    return True
            case ast.Call(func=ast.Attribute(attr=method, value=owner)):
                if method == "get" or mutation(owner) is taker:
                    return True
    return False


def _matches_whole_names(project: Project, call: ast.Call) -> bool:
    """Whether names are compared from their start, with patterns that do not expect `module.`."""
    for use in _name_uses(call):
        outer, taker = parent(use), call_taking(use)
        if last_name(outer) == "startswith" and (test := call_of(outer)):
            patterns = test.args
        elif taker and last_name(taker.func) in ("fnmatch", "fnmatchcase"):
            patterns = taker.args[1:]
        elif isinstance(outer, ast.Compare) and outer.left is use:
            patterns = outer.comparators if not isinstance(outer.comparators[0], ast.Call) else []
            patterns = [p for p in patterns if string(p) or isinstance(p, ast.List | ast.Tuple | ast.Set)]
        else:
            continue
        parts = (node for pattern in patterns for node in ast.walk(pattern) if isinstance(node, ast.expr))
        values = project.containers.leaves(project.inference.union(parts))
        spelled = [value.text for value in values if isinstance(value, Plain)]
        if patterns and not any(word.startswith(("module", "*")) for word in spelled):
            return True
    return False


def _is_passed_by_users(project: Project, model: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether a model comes in through a function that code outside the project may call."""
    if model in seen:
        return False
    seen.add(model)
    sources: list[ast.AST | None] = []
    if isinstance(model, ast.arg) and isinstance(function := function_of(model), Def):
        passed = [node for node in project.calls.passed_to(model)[0] if function_of(node) is not function]
        if _is_open_to_users(project, function, has_callers=bool(passed)):
            return True
        sources += passed
    elif isinstance(model, ast.Name):
        sources += [b if isinstance(b, ast.arg) else assigned_value(b) for b in scopes.bindings(model)]
    elif (name := own_attribute(model)) and (cls := class_around(model)):
        sources += map(assigned_value, project.classes.stores(project.classes.family(cls), name))
    return any(_is_passed_by_users(project, source, seen) for source in sources if source)


def _is_open_to_users(project: Project, function: Def, has_callers: bool) -> bool:
    """Whether outside code may pass a whole model to this function.

    That excludes a module's methods, which are given its parts, and callbacks such as those of `apply`, which
    visit every layer.
    """
    if class_of(function) in project.classes.modules or any(
        map(call_taking, project.calls.mentions(function.name))
    ):
        return False
    is_public = function.name.endswith("__") or not function.name.startswith("_")
    return not has_callers or (is_public and not project.fact(wraps))


RULE = Rule(
    name="wrapper-traversal",
    group="replication",
    title="Unwrap a model before walking its layers",
    finds="""A loop that filters a model's `children()`, or matches the start of its layers' names, where the
        model can be a wrapper or is passed in by a library's users. Loops that always recurse are left
        alone.""",
    why="""A wrapper has one child, `module`, and no weights of its own. Regularisers, constraints and
        initialisers that pick layers find none, and silently do nothing.""",
    error="AttributeError: 'float' object has no attribute 'data'",
    remedy="""The walk starts from the model inside, so it picks the same layers as on one GPU. The fix
        is unsafe where the project wraps the model on one GPU too, because the walk then finds
        layers that it never found before. It is also unsafe where the project wraps the model and
        the names are stored or used as keys, because they lose their `module.`.""",
    example=Example(
        """
        from torch import nn

        def penalty(model):
            layers = [child for child in model.children() if isinstance(child, nn.Linear)]
            return sum(layer.weight.abs().sum() for layer in layers)
        """,
        """
        from torch import nn
        import ddp_support as ddp

        def penalty(model):
            layers = [child for child in ddp.unwrap(model).children() if isinstance(child, nn.Linear)]
            return sum(layer.weight.abs().sum() for layer in layers)
        """,
    ),
    find=find,
)
