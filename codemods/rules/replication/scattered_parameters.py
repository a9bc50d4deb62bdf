import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Made, Tensor
from codemods.analysis.pytorch.wrappers import wrapper_uses
from codemods.analysis.source.syntax import (
    Def,
    argument,
    arguments,
    call_of,
    first_statement,
    function_of,
    text,
)
from codemods.editing.edits import Edit, Fix, Insert, Support, replace
from codemods.rules.base import Diagnosis, Example, Rule


def find(project: Project) -> Iterator[Diagnosis]:
    passed: dict[ast.arg, list[tuple[ast.Call, ast.expr]]] = {}
    for call in filter(None, map(call_of, project.fact(wrapper_uses))):
        for node in arguments(call):
            for parameter in project.calls.receivers(node, call):
                passed.setdefault(parameter, []).append((call, node))
    for parameter, sites in passed.items():
        if weights := [node for _, node in sites if _holds_parameters(project, node)]:
            found = _copied(project, parameter, sites)
            remedy = "the fix passes each replica a whole copy" if found else "build it in `forward`"
            for node in weights:
                yield Diagnosis(
                    node,
                    f"DataParallel splits the weights in `{text(node)}` along dimension 0, like a batch; "
                    f"{remedy}",
                    found,
                )


def _holds_parameters(project: Project, node: ast.expr) -> bool:
    leaves = project.containers.leaves(project.infer(node))
    return any(isinstance(leaf, Tensor) and leaf.role == "parameter" for leaf in leaves)


def _copied(project: Project, parameter: ast.arg, sites: list[tuple[ast.Call, ast.expr]]) -> Fix | None:
    """The fix for every call that passes this argument, since others may pass weights derived from these."""
    forward = function_of(parameter)
    first = first_statement(forward) if isinstance(forward, Def) else None
    wrappers = project.inference.union(call.func for call, _ in sites)
    is_plain = all(
        isinstance(w, Made) and not argument(w.call, 3, "dim")
        for w in wrappers
        if project.classes.is_wrapper(w)
    )
    if first is None or not is_plain:
        return None
    edits: list[Edit] = [Insert(first, (f"{parameter.arg} = ", Support("received"), f"({parameter.arg})"))]
    edits += [
        replace(node, Support("for_each_replica"), "(", call.func, ", ", node, ")")
        for call, node in sites
        if not isinstance(node, ast.Constant)
    ]
    return Fix(tuple(edits))


RULE = Rule(
    name="scattered-parameters",
    group="replication",
    title="Hand each replica the whole parameter dict",
    finds="Parameters, or MAML's dict of them, that the caller passes to a wrapped model.",
    why="""DataParallel splits every tensor that it is passed along the first dimension. Each replica
        then gets some rows of each weight.""",
    error="RuntimeError: mat1 and mat2 shapes cannot be multiplied",
    remedy="""`for_each_replica` stacks one view of each weight for every replica, and `received` removes the
        extra dimension in `forward`. Gradients reach the caller's tensors. On one device both do nothing.""",
    example=Example(
        """
        import torch

        class Learner(torch.nn.Linear):
            def forward(self, x, weights):
                return x @ weights["weight"].T

        learner = Learner(4, 2)
        model = torch.nn.DataParallel(learner)
        y = model(torch.ones(6, 4), dict(learner.named_parameters()))
        """,
        """
        import torch
        import ddp_support as ddp

        class Learner(torch.nn.Linear):
            def forward(self, x, weights):
                weights = ddp.received(weights)
                return x @ weights["weight"].T

        learner = Learner(4, 2)
        model = torch.nn.DataParallel(learner)
        y = model(torch.ones(6, 4), ddp.for_each_replica(model, dict(learner.named_parameters())))
        """,
    ),
    find=find,
)
