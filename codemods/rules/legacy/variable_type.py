import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import parent
from codemods.editing.edits import Imported, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule


def find(project: Project) -> Iterator[Diagnosis]:
    for reference in project.references_to(torch_api.VARIABLE):
        match comparison := parent(reference):
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                other = left if right is reference else right
            case _:
                continue
        match other:
            case (
                ast.Call(func=ast.Name(id="type"), args=[value])
                | ast.Attribute(attr="__class__", value=value)
            ):
                negation = "not " * isinstance(operator, ast.NotEq | ast.IsNot)
                edit = replace(
                    comparison, f"{negation}isinstance(", value, ", ", Imported("torch"), ".Tensor)"
                )
                message = (
                    "no tensor has the type `Variable`, so the wrong branch runs; the fix tests for a tensor"
                )
                yield Diagnosis(comparison, message, fix(edit))


RULE = Rule(
    name="variable-type",
    group="legacy",
    title="Test for tensors, not for the type Variable",
    finds="""`type(x) == Variable`. A plain `Variable(x)` and `isinstance(x, Variable)` still work and
        are left alone: the call detaches its argument, so removing it could change gradients.""",
    why="""`Variable(x)` returns a `Tensor` since torch 0.4, so the test is always false. The usual
        `repackage_hidden` then takes a tensor for a tuple, and recurses into its rows.""",
    error="TypeError: iteration over a 0-d tensor",
    remedy="The test becomes `isinstance(x, torch.Tensor)`.",
    example=Example(
        """
        import torch
        from torch.autograd import Variable

        def detached(state):
            if type(state) == Variable:
                return Variable(state.data)
            return tuple(detached(part) for part in state)
        """,
        """
        import torch
        from torch.autograd import Variable

        def detached(state):
            if isinstance(state, torch.Tensor):
                return Variable(state.data)
            return tuple(detached(part) for part in state)
        """,
    ),
    find=find,
)
