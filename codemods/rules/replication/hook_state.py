import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    call_of,
    function_of,
    last_name,
    parent,
    text,
    within,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.hooks import keeps_features

_USES_DEVICE = re.compile(r"\.device\b|get_device|current_device|get_ident")
_REGISTRATIONS = ("register_forward_hook", "register_forward_pre_hook")


def find(project: Project) -> Iterator[Diagnosis]:
    for method in project.attributes(*_REGISTRATIONS) if project.fact(Scattering).splits else ():
        call, layer = call_of(method), method.value
        if call is None or all(map(project.classes.is_wrapper, project.infer(layer))):
            continue  # a hook on the wrapper sees the whole batch
        hooks = project.calls.functions(argument(call, 0, "hook"))
        is_keeping = any(keeps_features(project, it) and not _USES_DEVICE.search(text(it)) for it in hooks)
        if is_keeping and _is_wrapped(project, layer) and not _is_temporary(project, call):
            yield Diagnosis(
                call,
                "every replica runs this hook on its own chunk, so it stores only one chunk, or all of "
                "them in any order; return the features from `forward`, or store them by `output.device`",
            )


def _is_wrapped(project: Project, layer: ast.AST) -> bool:
    """Whether a layer is taken from a wrapped model, through attributes, variables, loops and arguments."""
    scattering, classes = project.fact(Scattering), project.classes
    wrapped = {it.cls for it in scattering.layers if isinstance(it, Instance)}
    sources = reachable([layer], lambda it: filter(None, _sources(project, it)))
    for value in (value for source in sources for value in project.infer(source)):
        if value in scattering.layers or getattr(value, "call", None) in scattering.splits:
            return True
        if isinstance(value, Instance) and not value.call and wrapped.intersection(classes.family(value.cls)):
            return True  # the `self` of a wrapped class
    return False


def _sources(project: Project, node: ast.AST) -> list[ast.AST | None]:
    match node:
        case ast.arg():
            return [*project.calls.passed_to(node)[0]]
        case ast.Name(ctx=ast.Load()):
            return [*scopes.bindings(node)]
        case ast.Name() | ast.Tuple():
            outer = parent(node)
            return [
                outer
                if isinstance(outer, ast.Tuple)
                else assigned_value(node) or getattr(outer, "iter", None)
            ]
        case ast.Attribute(value=value) | ast.Subscript(value=value):
            return [value]
        case ast.Call(func=ast.Name(id="getattr" | "dict" | "list" | "enumerate"), args=[value, *_]):
            return [value]
        case ast.Call(func=ast.Attribute(value=value)):
            return [value]
    return []


def _is_temporary(project: Project, call: ast.Call) -> bool:
    """Whether the hook is removed again before any wrapper runs, as in a model summary or a FLOP counter."""
    function = function_of(call)
    while function and (outer := function_of(function)):
        function = outer
    calls = within(function, ast.Call) if function else []
    is_removed = any(last_name(it.func) == "remove" and not it.args for it in calls)
    return is_removed and not any(it in project.fact(Scattering).calls for it in calls)


RULE = Rule(
    name="hook-state",
    group="replication",
    title="Report hooks that keep one replica's features",
    finds="""A forward hook on a layer of a wrapped model that stores the layer's input or output for other
        code to read. A hook that stores it by device is left alone.""",
    why="""Each replica calls the same hook from its own thread. A variable ends up with one replica's chunk,
        on any GPU, and a list with all chunks in any order.""",
    error="",
    remedy="""There is no automatic fix, because it changes the module's interface. Return the features from
        `forward`, as torchvision's `create_feature_extractor` does, so that they are gathered.""",
    example=Example(
        """
        from torch import nn

        net = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
        features = {}

        def keep(layer, inputs, output):
            features["middle"] = output

        net[0].register_forward_hook(keep)
        model = nn.DataParallel(net)

        def embed(x):
            model(x)
            return features["middle"]
        """
    ),
    find=find,
)
