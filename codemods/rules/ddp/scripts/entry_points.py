"""The scripts that run a model through DataParallel, directly or in a file that they import.

if __name__ == "__main__":
    train(nn.DataParallel(net))
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from posixpath import basename

from codemods.analysis.inference import packaging
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.file_kinds import is_test, runs_code_at_import
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import Def, conditions, conjuncts, has_main_guard, last_name, module_of
from codemods.rules.ddp.scripts.reach import Reach, UsageGraph, unit_of
from codemods.rules.ddp.scripts.wrapper_references import convertible_references

_OWN_PROCESSES = words(
    """torch.distributed.init_process_group torch.nn.parallel.DistributedDataParallel
    apex.parallel.DistributedDataParallel accelerate.Accelerator deepspeed.initialize horovod.torch.init
    pytorch_lightning.Trainer lightning.Trainer lightning.pytorch.Trainer lightning.Fabric
    mmcv.runner.init_dist mmengine.dist.init_dist timm.utils.init_distributed_device detectron2.engine.launch
    deepspeed.init_distributed mmcv.parallel.MMDistributedDataParallel"""
)
_SETUP = words("ddp_support.setup")


@dataclass(frozen=True)
class EntryPoint:
    script: Module
    commands: list[Def]
    """The functions that the package installs as commands."""
    reach: Reach
    wraps: list[ast.expr]
    is_converted: bool
    is_for_one_gpu: bool = False
    """Whether it never used DataParallel. `wraps` then holds the models that it trains."""

    @property
    def trains(self) -> bool:
        return _trains(self.reach)


def entry_points(project: Project) -> list[EntryPoint]:
    found = scripts_running(project, project.fact(convertible_references))
    models = [model for call in project.calls_to("ddp_support.distribute") for model in call.args[:1]]
    others = (it for it in scripts_running(project, models) if all(it.script is not e.script for e in found))
    return found + [replace(it, is_for_one_gpu=True) for it in others]


def scripts_running(project: Project, everywhere: list[ast.expr]) -> list[EntryPoint]:
    if not everywhere:
        return []
    found = []
    for script, commands in scripts(project, {module_of(wrap) for wrap in everywhere}):
        reach = Reach(project.fact(UsageGraph), script, commands)
        reached = [wrap for wrap in everywhere if wrap in reach and not _is_for_training(wrap, reach)]
        if reached:
            is_converted = any(project.calls_in(script, _SETUP))
            found.append(EntryPoint(script, commands, reach, reached, is_converted))
    return found


def _is_for_training(wrap: ast.expr, reach: Reach) -> bool:
    """Whether a wrap stands under `if opt.is_train`, in a script that never trains."""
    tests = (test for test, holds in conditions(wrap) if holds)
    parts = (part for test in tests for part in conjuncts(test))
    if not any(re.fullmatch("(is_?)?train(ing)?", last_name(part), re.I) for part in parts):
        return False
    return not _trains(reach)


def _trains(reach: Reach) -> bool:
    return any(call in reach for module in reach.modules for call in module.calls("backward", "zero_grad"))


def own_processes(project: Project, module: Module) -> list[ast.Call]:
    """Where a file starts a process group itself, or through a framework."""
    return project.calls_in(module, _OWN_PROCESSES)


def has_own_processes(project: Project) -> bool:
    return any(own_processes(project, module) for module in project.modules)


def scripts(project: Project, wrapping: set[Module]) -> Iterator[tuple[Module, list[Def]]]:
    installed = project.fact(packaging.commands)
    for module in project.modules:
        if not module.path.endswith(".py") or basename(module.path) == "setup.py" or is_test(module):
            continue
        names = [it.function for it in installed if it.path == module.path]
        commands = [node for node in module.tree.body if isinstance(node, Def) and node.name in names]
        is_main = has_main_guard(module) or "automain" in module.attributes  # Sacred calls such a function
        if commands or is_main or _is_flat_script(project, module, module in wrapping):
            yield module, commands


def _is_flat_script(project: Project, module: Module, wraps_itself: bool) -> bool:
    """Whether a file without a main block is a script."""
    if basename(module.path) == "__init__.py":
        return False
    if module.path not in project.importers:
        return runs_code_at_import(module) or (
            wraps_itself and any(unit_of(w) is module.tree for w in project.fact(convertible_references))
        )
    return wraps_itself and any(isinstance(node, ast.For | ast.While) for node in module.tree.body)
