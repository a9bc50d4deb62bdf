"""A batch that is an object which DataParallel cannot scatter. Every rank would run all of it.

model(Batch(images, labels))
"""

from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.rules.ddp.edits.changes import Obstacle
from codemods.rules.replication.helpers.unsplit import unsplit_inputs


def batch_object_obstacles(project: Project) -> Iterator[Obstacle]:
    for it in project.fact(unsplit_inputs):
        if it.kind:
            reason = f"a `{it.kind}` cannot be split, so every row would come back once for each rank"
            yield Obstacle(it.node, reason, "Pass its tensors, or a dict of them.")
