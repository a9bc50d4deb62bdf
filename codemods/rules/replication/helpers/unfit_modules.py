"""Finds modules that lose state when replicated, and the constructor argument to wrap instead."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Class, Instance, Made, Value
from codemods.analysis.pytorch.lost_state import lost_state
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Source
from codemods.analysis.source.reading import read
from codemods.analysis.source.syntax import inside, parent, targets_of

_MAX_LIBRARY_FILES = 300


@dataclass(frozen=True)
class Unfit:
    name: str
    state: str
    """The attribute that `forward` sets and other code reads."""
    part: tuple[int, str] | None
    """The position and name of the constructor's argument that `forward` calls with the batch."""
    is_part_registered: bool


def why_unfit(project: Project, model: Value) -> Unfit | None:
    """Why a model cannot be replicated, or None if it can. Its class may be in an installed package."""
    if isinstance(model, Instance):
        return _of_class(project, model.cls)
    if not isinstance(model, Made) or model.name.startswith("torch"):
        return None
    *package, name = model.name.split(".")
    if not package or not (library := _library(project, package[0])):
        return None
    classes = (
        value.node for value in library.exports.exported("/".join(package), name) if isinstance(value, Class)
    )
    return next(filter(None, (_of_class(library, cls) for cls in classes)), None)


def _library(project: Project, package: str) -> Project | None:
    """An index of an installed package. Large ones are skipped, and assumed to support DataParallel."""
    known = project.fact(_libraries)
    if package not in known:
        known[package] = None
        for folder in project.options.libraries:
            paths = [*Path(folder, package).rglob("*.py"), *folder.glob(f"{package}.py")]
            if 0 < len(paths) <= _MAX_LIBRARY_FILES:
                results = (read(path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths)
                sources = {result.path: result for result in results if isinstance(result, Source)}
                known[package] = Project(sources, frozenset(), replace(project.options, libraries=()))
                break
    return known[package]


def _libraries(project: Project) -> dict[str, Project | None]:
    """The cache of `_library`. It is a fact so that it lasts as long as the project's index."""
    return {}


def _of_class(project: Project, cls: ast.ClassDef) -> Unfit | None:
    lineage = project.classes.mro(cls)
    lost = (state for state in project.fact(lost_state) if state.is_read_outside and state.cls in lineage)
    if (state := next(lost, None)) is None:
        return None
    for forward in project.classes.methods(cls, "forward"):
        batch = [use for parameter in scopes.parameters(forward)[1:2] for use in scopes.uses(parameter)]
        for builder in project.classes.methods(cls, "__init__"):
            for position, parameter in enumerate(scopes.parameters(builder)[1:]):
                calls = Flow(project, scopes.uses(parameter)).calls
                if any(inside(call, forward) and call.args and call.args[0] in batch for call in calls):
                    return Unfit(
                        cls.name, state.store.attr, (position, parameter.arg), _registers(project, parameter)
                    )
    return Unfit(cls.name, state.store.attr, None, False)


def _registers(project: Project, parameter: ast.arg) -> bool:
    """Whether a constructor assigns an argument unchanged, itself or through a base class."""
    for use in scopes.uses(parameter):
        call = parent(use)
        further = project.calls.receivers(use, call) if isinstance(call, ast.Call) else []
        if targets_of(use) or any(_registers(project, other) for other in further if other is not parameter):
            return True
    return False
