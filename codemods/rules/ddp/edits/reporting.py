"""Logs, experiment trackers and prompts. Prints and progress bars need no edit: `setup()` mutes them.

writer = SummaryWriter(folder)
logging.FileHandler(path), wandb.init(), input()
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    ancestors,
    argument,
    call_of,
    function_of,
    keyword,
    last_name,
    parent,
    statement_of,
)
from codemods.editing.edits import AddArgument, Enclose, Support
from codemods.rules.ddp.edits.changes import Change, deferred, is_support_call, passed_through, routed
from codemods.rules.ddp.scripts.workers import runs_in_worker

_FAULT = "every rank would report this"
_HANDLERS = words(
    """logging.FileHandler logging.handlers.RotatingFileHandler logging.handlers.TimedRotatingFileHandler
    logging.handlers.WatchedFileHandler"""
)
# Each rank gets its own lock file too. A shared lock could deadlock with a collective.
_LOG_FILES = _HANDLERS | words("loguru.logger.add logzero.logfile filelock.FileLock filelock.SoftFileLock")
_REPORTERS = words(
    """visdom.Visdom tensorboard_logger.Logger tensorflow.summary.FileWriter comet_ml.Experiment aim.Run
    tensorflow.summary.create_file_writer tensorflow.compat.v1.summary.FileWriter comet_ml.start neptune.init
    neptune.init_run clearml.Task.init mlflow.start_run cv2.VideoWriter imageio.get_writer dvclive.Live
    imageio.v2.get_writer torchnet.logger.VisdomPlotLogger torchnet.logger.VisdomLogger visualdl.LogWriter"""
)
_RUNS = words("wandb.init swanlab.init")
_ONCE = words(
    """logging.config.dictConfig logging.config.fileConfig tensorboard_logger.configure
    tensorboard_logger.log_value"""
)
_PROMPTS = words("input getpass.getpass click.confirm click.prompt sys.stdin.read sys.stdin.readline")


def reporting_changes(project: Project, module: Module) -> Iterator[Change]:
    paths = [argument(call, 0, "filename") for call in project.calls_in(module, _LOG_FILES)]
    paths += [
        argument(call, None, "filename") for call in project.calls_in(module, words("logging.basicConfig"))
    ]
    for call in module.calls("__init__") if "FileHandler" in module.text else ():
        owners = {name.removesuffix(".__init__") for name in project.names(call.func)}
        if {owner.removesuffix("()") for owner in owners} & _HANDLERS:
            paths.append(argument(call, int(bool(owners & _HANDLERS)), "filename"))
    for path in paths:
        if path and not is_support_call(project, path):
            yield passed_through(path, "scratch_path", "every rank would use this file")
    yield from (routed(call, "main_only", _FAULT) for call in _reporters(project, module))
    yield from (routed(call, "start_run", _FAULT) for call in project.calls_in(module, _RUNS))
    yield from (routed(call, "once", _FAULT) for call in project.calls_in(module, _ONCE))
    yield from (
        routed(call, "once", "every rank would ask this") for call in project.calls_in(module, _PROMPTS)
    )
    for call in module.calls("add_graph"):  # tracing ends with an ordinary call of the model
        if not project.calls.targets(call):
            yield routed(call, "once", "rank 0 would call the model alone, and wait for the others")
    yield from _library_calls(project, module)
    yield from _background_processes(project, module)


def _is_reporter(name: str) -> bool:
    return name in _REPORTERS or name.endswith(".SummaryWriter")


def _reporter_classes(project: Project) -> dict[str, ast.ClassDef]:
    subclasses = (
        cls for cls in project.classes.all if {"SummaryWriter", "Visdom"} & set(map(last_name, cls.bases))
    )
    return {
        cls.name: cls for cls in subclasses if any(map(_is_reporter, project.classes.external_bases(cls)))
    }


def inside_reporter(project: Project, node: ast.AST) -> bool:
    """Whether code belongs to a subclass of a reporter, of which only rank 0 has an instance."""
    return any(outer in project.fact(_reporter_classes).values() for outer in ancestors(node))


def _reporters(project: Project, module: Module) -> Iterator[ast.Call]:
    yield from project.calls_in(module, _REPORTERS)
    for call in module.calls("run_async"):  # a process that encodes the frames which it is sent
        if any(name.startswith("ffmpeg.") for name in project.names(call.func)):
            yield call
    own = project.fact(_reporter_classes)
    for call in module.calls(*sorted({"SummaryWriter", *own})):
        classes = project.classes.named_by(call.func)
        if not classes or project.names(call.func) or any(cls in own.values() for cls in classes):
            yield call


def _library_calls(project: Project, module: Module) -> Iterator[Change]:
    if "mlflow" not in module.text and "torchmetrics" not in module.text:
        return
    for name in sorted(module.identifiers):
        for call in module.calls(name):
            origins = {known.partition(".")[0] for known in project.names(call.func) if "()" not in known}
            if "mlflow" in origins and name.startswith(("log_", "set_", "end_", "save_", "create_")):
                yield routed(call, "once", _FAULT)
            is_metric = "torchmetrics" in origins and name[:1].isupper() and not name.startswith("Metric")
            if is_metric and not keyword(call, "sync_on_compute"):
                fault = "this metric would add up the ranks, each of which has seen every sample"
                yield Change(call, fault, (AddArgument(call, ("sync_on_compute=False",)),))


def _background_processes(project: Project, module: Module) -> Iterator[Change]:
    """Processes that only rank 0 starts.

    One that is left running gets no barrier, since only rank 0 may get there, as to start a visdom server.
    """
    fault = "every rank would start this process"
    for call in project.calls_in(module, words("subprocess.Popen os.popen")):
        statement = statement_of(call)
        if parent(call) is statement and isinstance(statement, ast.Expr):
            yield Change(call, fault, (Enclose(statement, statement, ("if ", Support("rank"), "() == 0:")),))
        elif outer := call_of(parent(call)):
            # A spawned loader worker imports the file again, and needs its own result.
            is_at_import = not function_of(call) and module.path in project.importers
            reads = last_name(outer.func).startswith("read") and not runs_in_worker(project, call)
            if last_name(outer.func) in ("wait", "communicate", "close") or (reads and not is_at_import):
                yield deferred(outer, "once", fault)
