import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import origins
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import argument, text
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries.releases import is_reached

_SAMPLES = frozenset({"random.sample", "random.Random().sample"})


def find(project: Project) -> Iterator[Diagnosis]:
    for call in (
        call for module in project.mentioning("sample") for call in project.calls_in(module, _SAMPLES)
    ):
        population = argument(call, 0, "population")
        if population and _may_be_a_set(project, population) and is_reached(project, "Python 3.11"):
            message = (
                f"`{text(population)}` is a set or a view of a dict, which `random.sample` rejects since "
                "Python 3.11; the fix makes it a list"
            )
            yield Diagnosis(population, message, fix(replace(population, "list(", population, ")")))


def _may_be_a_set(project: Project, node: ast.expr) -> bool:
    return any(_makes_a_set(project, origin) for origin in origins(project, node))


def _makes_a_set(project: Project, node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="keys" | "items"), args=[]):
            return not project.calls.targets(node)
        case ast.Call(func=function):
            return bool(project.names(function) & {"set", "frozenset"})
        case ast.BinOp(left=left, op=ast.Sub() | ast.BitAnd() | ast.BitOr()):
            return _makes_a_set(project, left)
    return isinstance(node, ast.Set | ast.SetComp)


RULE = Rule(
    name="sample-from-set",
    group="legacy",
    title="Give random.sample a list",
    finds="`random.sample` on a set, or on the `keys()` or `items()` of a dict, as in a few-shot sampler.",
    why="Since Python 3.11, `random.sample` takes only a sequence.",
    error="TypeError: Population must be a sequence.  For dicts or sets, use sorted(d).",
    remedy="""The fix passes `list(...)`. Older releases made the same conversion, so a seed gives the same
        draws.""",
    example=Example(
        """
        import random

        def episode(images_by_class, ways):
            return random.sample(images_by_class.keys(), ways)
        """,
        """
        import random

        def episode(images_by_class, ways):
            return random.sample(list(images_by_class.keys()), ways)
        """,
    ),
    find=find,
)
