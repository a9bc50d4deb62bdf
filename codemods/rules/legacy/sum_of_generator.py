import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries.releases import is_reached


def find(project: Project) -> Iterator[Diagnosis]:
    for module in project.mentioning("sum"):
        for call in module.calls("sum"):
            is_of_generator = len(call.args) == 1 and isinstance(call.args[0], ast.GeneratorExp)
            if not is_of_generator or call.keywords or "numpy.sum" not in project.names(call.func):
                continue
            if is_reached(project, "NumPy 2.4"):
                message = "`numpy.sum` rejects a generator since NumPy 2.4; Python's own `sum` takes one"
                yield Diagnosis(call, message, None if _hides_sum(module) else fix(replace(call.func, "sum")))


def _hides_sum(module: Module) -> bool:
    """Whether `sum` may be something other than the builtin anywhere in the file."""
    names = []
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.arg):
            names.append(node.arg)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name)
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
    return "sum" in names or "*" in names


RULE = Rule(
    name="sum-of-generator",
    group="legacy",
    title="Sum a generator with Python's sum",
    finds="`numpy.sum` of a generator expression, as in a count of a model's parameters.",
    why="Since NumPy 2.4, `numpy.sum` does not take a generator.",
    error="TypeError: Calling np.sum(generator) is deprecated.",
    remedy="The fix calls Python's `sum`, to which older releases passed the generator.",
    example=Example(
        """
        import numpy as np

        def size(model):
            return np.sum(np.prod(p.shape) for p in model.parameters())
        """,
        """
        import numpy as np

        def size(model):
            return sum(np.prod(p.shape) for p in model.parameters())
        """,
    ),
    find=find,
)
