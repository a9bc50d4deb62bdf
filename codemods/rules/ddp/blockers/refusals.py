"""What cannot be converted safely. The entry point then keeps DataParallel."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.pytorch.lost_state import lost_state, may_be_replicated
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    argument,
    is_constant,
    keyword,
    last_name,
    location,
    string,
    targets_of,
    text,
    within,
)
from codemods.rules.ddp.blockers.backward_draws import backward_draw_obstacles
from codemods.rules.ddp.blockers.batch_objects import batch_object_obstacles
from codemods.rules.ddp.blockers.outside_tensors import outside_tensor_obstacles
from codemods.rules.ddp.blockers.replica_results import replica_result_obstacles
from codemods.rules.ddp.blockers.shared_memory import shared_memory_obstacles
from codemods.rules.ddp.edits.changes import Obstacle
from codemods.rules.ddp.edits.open_files import may_write
from codemods.rules.ddp.edits.rng_states import repeated_draws
from codemods.rules.ddp.frameworks.run_managers import sweep_obstacles
from codemods.rules.ddp.scripts.entry_points import EntryPoint
from codemods.rules.ddp.scripts.workers import runs_in_worker
from codemods.rules.ddp.scripts.wrapper_references import is_foreign, is_mmcv_on_one_gpu

_SYNC_BATCH_NORM = words("torch.nn.SyncBatchNorm torch.nn.SyncBatchNorm.convert_sync_batchnorm")
_DATABASES = words("sqlite3.connect shelve.open")
_STORES = words("dbm.open zarr.open zarr.open_array zarr.open_group netCDF4.Dataset pandas.HDFStore")
_MAPPED_FILES = words("numpy.memmap numpy.lib.format.open_memmap")
_STARTERS = words(
    """multiprocessing.Process torch.multiprocessing.Process torch.multiprocessing.spawn threading.Thread"""
)


def entry_obstacles(project: Project, entry: EntryPoint) -> Iterator[Obstacle]:
    """The obstacles that depend on which script runs the code."""
    yield from project.fact(replica_result_obstacles)
    yield from batch_object_obstacles(project)
    yield from repeated_draws(project)
    for lost in () if entry.is_for_one_gpu else project.fact(lost_state):
        # State that only the next forward() reads is no obstacle: DataParallel lost it too.
        is_needed = lost.is_read_outside and may_be_replicated(project, lost.cls)
        is_needed &= last_name(lost.store) != "training"  # the mode does not depend on the batch
        if is_needed and lost.store in entry.reach and lost.read in entry.reach:
            place = location(lost.read)
            reason = (
                f"`{text(lost.store)}` is set on a replica, so {place} would not see the whole batch's value"
            )
            yield Obstacle(lost.store, reason, "Return it from `forward`, and read it from the output.")
    for wrap in entry.wraps:
        if is_mmcv_on_one_gpu(project, wrap):
            remedy = "For several, start the script with mmcv's `--launcher pytorch`."
            yield Obstacle(wrap, "mmcv runs this wrapper on one GPU", remedy)
        elif is_foreign(project, wrap):
            reason = f"`{text(wrap)}` comes from another package, and splits batches in its own way"
            yield Obstacle(wrap, reason, "Subclass nn.DataParallel in this project, and override `scatter`.")
    for importer, path in entry.reach.unreadable:
        stem = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        for statement in importer.imports:
            if stem in re.findall(r"\w+", ast.unparse(statement)):
                reason = f"it imports {path}, which could not be read, so its side effects are unknown"
                yield Obstacle(statement, reason, "Fix the error that is reported for that file.")
    for module in entry.reach.modules:
        for call in project.calls_in(module, _STARTERS):
            target = argument(call, 0 if last_name(call.func) == "spawn" else None, "target")
            reached = project.calls.reach(project.calls.functions(target))
            if any(wrap in within(body, type(wrap)) for body in reached for wrap in entry.wraps):
                reason = "the model is wrapped in another process or thread, which torchrun does not manage"
                yield Obstacle(call, reason, "Call the function directly.")


def module_obstacles(project: Project, module: Module) -> Iterator[Obstacle]:
    """The obstacles in one file, whichever script runs it."""
    for call in project.calls_in(module, _SYNC_BATCH_NORM):
        reason = (
            "SyncBatchNorm is plain BatchNorm under DataParallel, and would start to share its statistics"
        )
        yield Obstacle(call, reason, "Use the plain BatchNorm layers.")
    stores = [
        call for call in project.calls_in(module, _DATABASES) if string(argument(call, 0)) != ":memory:"
    ]
    for call in project.calls_in(module, _MAPPED_FILES):
        mode = argument(call, 2 if last_name(call.func) == "memmap" else 1, "mode")
        stores += [call] if may_write(project, mode) and string(mode) != "c" else []
    stores += [call for call in module.calls("begin") if _writes_to_lmdb(call)]
    for call in project.calls_in(module, _STORES):
        stores += [call] if may_write(project, argument(call, 1, "mode")) else []
    for call in stores:
        remedy = "Move the writing into a function, and call that through `ddp_support.once`."
        yield Obstacle(call, "every rank would write to this file", remedy)
    yield from sweep_obstacles(project, module)
    yield from _unshared_effects(project, module)
    yield from shared_memory_obstacles(project, module)
    yield from backward_draw_obstacles(project, module)
    yield from outside_tensor_obstacles(project, module)


def _writes_to_lmdb(begin: ast.Call) -> bool:
    write = argument(begin, 2, "write")
    return write is not None and not is_constant(write, False)


def _unshared_effects(project: Project, module: Module) -> Iterator[Obstacle]:
    for call in project.calls_in(module, words("subprocess.Popen")):
        # A process whose output is read is taken for a query, which every rank may run.
        asks = "PIPE" in text(argument(call, None, "stdout") or call.func) and not keyword(call, "stdin")
        if targets_of(call) and not asks and not runs_in_worker(project, call):
            yield Obstacle(call, "every rank would start this process", "Use `subprocess.run`.")
    for call in project.calls_in(module, words("os.open")):
        if re.search("O_(WRONLY|RDWR|CREAT)", text(call)) and "devnull" not in text(call):
            yield Obstacle(call, "every rank would write to this file", "Use `open`.")
    for call in module.calls("open"):
        if (string(argument(call, 1, "mode")) or "").startswith("a") and runs_on_replica(project, call):
            reason = "each replica appends to this file, and only the first rank's lines would reach it"
            yield Obstacle(call, reason, "Return the values from `forward`, and write them afterwards.")
