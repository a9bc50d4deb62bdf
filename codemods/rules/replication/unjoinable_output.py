import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import ANY, Part, Path, results, taken_from, trace
from codemods.analysis.inference.values import NUMBER, Plain
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source.syntax import conditions, last_name, returned, text
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.named_tuples import AS_NAMED_TUPLE, as_named_tuples, opaque_type

_PLAIN = {"number": "a number", "array": "a NumPy array", "string": "a string"}


def find(project: Project) -> Iterator[Diagnosis]:
    outputs = [
        (node, kind)
        for forward in project.fact(Scattering).forwards
        for result in returned(forward)
        if _is_returned_to_wrapper(project, result)
        for node in _leaves(project, result)
        if (kind := _kind(project, node))
    ]
    fixes = as_named_tuples(project, (cls for _, (_, cls) in outputs))
    for node, (name, cls) in outputs:
        found = fixes.get(cls) if cls else None
        remedy = (
            "return a tensor"
            if name in _PLAIN.values()
            else "return its tensors, and build it after the call"
        )
        yield Diagnosis(
            node,
            f"a wrapped model returns {name} here, which DataParallel cannot gather; "
            f"{AS_NAMED_TUPLE if found else remedy}",
            found,
        )


def _is_returned_to_wrapper(project: Project, result: ast.expr) -> bool:
    """False for a result under a flag of `forward` that no call of a wrapper passes."""
    scattering = project.fact(Scattering)
    options = {parameter.arg for parameter in scattering.inputs}
    asked = {
        it.id
        for test, holds in conditions(result)
        if holds
        for it in ast.walk(test)
        if isinstance(it, ast.Name)
    }
    passed = {word.arg for call in scattering.calls for word in call.keywords}
    return not (asked & options) - passed


def _leaves(project: Project, result: ast.expr) -> Iterator[ast.expr]:
    """The result and its items at any depth, as they are written in the `return` or a container."""

    def items(node: ast.AST, path: Path) -> list[Part]:
        inner = trace([(node, (ANY,))], partial(_within_containers, project))
        return [(item, ()) for item, rest in inner if not rest]

    return (node for node, _ in trace([(result, ())], items) if isinstance(node, ast.expr))


def _within_containers(project: Project, node: ast.AST, path: Path) -> list[Part]:
    if path != (ANY,):
        return []
    return taken_from(project, node, path) or results(project, node, path)


def _kind(project: Project, node: ast.expr) -> tuple[str, ast.ClassDef | None] | None:
    """Describes an output that `gather` cannot handle, and gives its class. None if it may be a tensor."""
    values = project.infer(node)
    if isinstance(node, ast.Call) and last_name(node.func) in ("item", "numpy", "tolist"):
        return _PLAIN["array" if last_name(node.func) == "numpy" else "number"], None
    if all(isinstance(value, Plain) and value.kind in _PLAIN for value in values):
        kind = min(value.kind for value in values if isinstance(value, Plain))
        is_sure = NUMBER not in values or not _may_be_a_sum(project, node)
        return (_PLAIN[kind], None) if is_sure else None
    kinds = {opaque_type(project, value) for value in values}
    if len(kinds) == 1 and (found := kinds.pop()) and text(node) != "self":
        return f"a `{found[0]}`", found[1]
    return None


def _may_be_a_sum(project: Project, node: ast.expr) -> bool:
    """Whether it comes from `sum(...)`, which inference takes for a number when it cannot see the items."""
    parts = trace([(node, ())], lambda it, path: taken_from(project, it, path) or results(project, it, path))
    return any(isinstance(it, ast.Call) and last_name(it.func) == "sum" for it, _ in parts)


RULE = Rule(
    name="unjoinable-output",
    group="replication",
    title="Return what DataParallel can gather",
    finds="""A dataclass, a distribution, another object, a number, an array or a string among the results
        of a model that the project wraps.""",
    why="""DataParallel gathers tensors, and looks for them only in tuples, lists and dicts. Anything else
        raises an error once there are two GPUs, except a string, which comes back garbled.""",
    error="TypeError: 'Prediction' object is not iterable",
    remedy="""A dataclass of tensors that is only built and read becomes a `NamedTuple`. That is unsafe if the
        project tests such a value with `isinstance(x, tuple)`. Otherwise return tensors, and call `.item()`
        or build the object after the call.""",
    example=Example(
        """
        from dataclasses import dataclass
        from torch import Tensor, nn

        @dataclass
        class Prediction:
            scores: Tensor

        class Tagger(nn.Linear):
            def forward(self, x):
                return Prediction(super().forward(x))

        model = nn.DataParallel(Tagger(4, 2))
        """,
        """
        from typing import NamedTuple
        from torch import Tensor, nn

        class Prediction(NamedTuple):
            scores: Tensor

        class Tagger(nn.Linear):
            def forward(self, x):
                return Prediction(super().forward(x))

        model = nn.DataParallel(Tagger(4, 2))
        """,
    ),
    find=find,
)
