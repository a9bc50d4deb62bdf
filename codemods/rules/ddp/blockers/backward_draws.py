"""Random draws in a custom `backward`, which would be the same on every rank.

def backward(ctx, gradient):
    return (gradient + torch.rand_like(gradient)).floor()
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import call_of, last_name, parent, within
from codemods.rules.ddp.edits.changes import Obstacle

_DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|bernoulli_?|multinomial|poisson|dropout|(uniform|normal|random)_?"
)


def backward_draw_obstacles(project: Project, module: Module) -> Iterator[Obstacle]:
    for cls in functions_on_replicas(project, module):
        bodies = project.calls.reach(project.classes.methods(cls, "backward"))
        calls = (call for body in bodies for call in within(body, ast.Call))
        reason = "every rank would draw the same numbers here for its chunk's gradient"
        remedy = "Draw them in `forward`, and keep them on `ctx`."
        yield from (Obstacle(it, reason, remedy) for it in calls if _DRAWS.fullmatch(last_name(it.func)))


def functions_on_replicas(project: Project, module: Module) -> Iterator[ast.ClassDef]:
    """The file's autograd functions that may run on a chunk."""
    for cls in module.nodes(ast.ClassDef) if "def backward" in module.text else ():
        if project.classes.is_autograd_function(cls) and _may_run_on_replica(project, cls):
            yield cls


def _may_run_on_replica(project: Project, cls: ast.ClassDef) -> bool:
    """Whether a function may run on a chunk. On the whole batch, equal draws on all ranks are right."""
    uses = [parent(mention) for mention in project.calls.mentions(cls.name)]
    return any(runs_on_replica(project, use) or not call_of(use) for use in uses)
