"""Hydra and Sacred, which make a folder and a log for each run. Only rank 0 should.

@hydra.main(config_path="conf")
experiment = sacred.Experiment()
"""

from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.rules.ddp.edits.changes import Change, Obstacle, is_handled, passed_through

_HELPERS = {
    "hydra_on_rank_zero": words("hydra.main"),
    "sacred_on_rank_zero": words("sacred.Experiment sacred.experiment.Experiment"),
}


def run_manager_changes(project: Project, module: Module) -> Iterator[Change]:
    for helper, names in _HELPERS.items():
        for call in project.calls_in(module, names) if helper.partition("_")[0] in module.text else ():
            if not is_handled(project, call):
                yield passed_through(call, helper, "each rank would make a run folder and a log")


def sweep_obstacles(project: Project, module: Module) -> Iterator[Obstacle]:
    for call in project.calls_in(module, words("wandb.agent")):
        reason = "the agent trains in a thread, and would give each rank other settings"
        yield Obstacle(
            call, reason, "Run `wandb agent` from the shell, with torchrun as the sweep's command."
        )
