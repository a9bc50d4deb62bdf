import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.editing.edits import Imported, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries.releases import is_reached


def find(project: Project) -> Iterator[Diagnosis]:
    for module in project.mentioning("sum"):
        for call in (it for it in module.calls("sum") if len(it.args) == 1 and not it.keywords):
            terms = call.args[0]
            if isinstance(terms, ast.List | ast.ListComp) and "torch.sum" in project.names(call.func):
                message = "`torch.sum` takes a tensor, and no list; the fix stacks the list first"
                yield Diagnosis(call, message, fix(replace(terms, Imported("torch"), ".stack(", terms, ")")))
            is_numpys = isinstance(terms, ast.GeneratorExp) and "numpy.sum" in project.names(call.func)
            if is_numpys and is_reached(project, "NumPy 2.4"):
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
    name="sum-argument",
    group="legacy",
    title="Sum a generator or a list of tensors",
    finds="""`numpy.sum` of a generator expression, as in a count of a model's parameters, and `torch.sum`
        of a list, as of the losses of several stages.""",
    why="Since NumPy 2.4, `numpy.sum` does not take a generator. `torch.sum` takes only a tensor.",
    error="""TypeError: Calling np.sum(generator) is deprecated.
        TypeError: sum(): argument 'input' (position 1) must be Tensor, not list""",
    remedy="The fix stacks a list. A generator goes to Python's `sum`, as it did in older releases of NumPy.",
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
