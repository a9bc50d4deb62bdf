"""A trained tensor that `forward` finds outside its model. Only an optimizer's step reduces its gradient.

def forward(self, x):
    return self.layer(x) * scale
scale.data -= 0.1 * scale.grad
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import function_of, is_load, location, parent, statement_of, text
from codemods.rules.ddp.edits.changes import Obstacle

_ONLY_CLEARS = re.compile(r"[\w.]+\.(zero|detach)_\(\)")


def outside_tensor_obstacles(project: Project, module: Module) -> Iterator[Obstacle]:
    for read in filter(is_load, module.attributes.get("grad", ())):
        if _ONLY_CLEARS.fullmatch(text(statement_of(read))) or text(parent(read)).endswith(" None"):
            continue
        variables = (it for it in scopes.bindings(read.value) if isinstance(it, ast.Name))
        uses = (use for it in variables for use in scopes.uses(it) if function_of(use) is not function_of(it))
        use = next((it for it in uses if runs_on_replica(project, it)), None)
        if use and not runs_on_replica(project, read):
            reason = f"`{text(read)}` would hold the gradient of one chunk, since {location(use)} uses it"
            yield Obstacle(read, reason, "Make it a parameter of the model.")
