"""Makes a process import the copy under test in place of the user's checkout, and records what it ran."""

from __future__ import annotations

import atexit
import json
import os
import site
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any, Iterable

from .hooks import Function, after_import, wrap

_SANDBOX = json.loads(os.environ["MIGRATE_DDP_SANDBOX"])
_WATCHED = frozenset(_SANDBOX["watched"])
RANKS = int(os.environ.get("WORLD_SIZE", "1")) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any((path + os.sep).startswith(folder + os.sep) for folder in folders)


# An environment or the temporary folder may lie inside the checkout without being part of it.
_NESTED = [
    folder
    for folder in map(
        os.path.realpath, [sys.prefix, sys.base_prefix, *site.getsitepackages(), _SANDBOX["scratch"]]
    )
    if folder.startswith(_SANDBOX["checkout"] + os.sep)
]
_OURS = os.path.dirname(_SANDBOX["records"])


def enter() -> None:
    sys.path[:] = [_in_copy(folder) for folder in sys.path]
    sys.meta_path.insert(0, _RedirectingFinder())
    sys.addaudithook(_audit)
    if "MIGRATE_DDP_COVERAGE" in os.environ:
        import_module(".coverage", __package__).install()
    after_import("wandb", _keep_wandb_offline)
    if _SANDBOX["real_gpus"]:
        atexit.register(_record_real_devices)


def _keep_wandb_offline() -> None:
    """Overrides `wandb.init(mode=...)`, which would take precedence over WANDB_MODE."""

    def start(initialise: Function, *args: Any, **kwargs: Any) -> Any:
        return initialise(
            *args, **{**kwargs, "mode": "disabled" if kwargs.get("mode") == "disabled" else "offline"}
        )

    if hasattr(sys.modules["wandb"], "init"):
        wrap(sys.modules["wandb"], "init", start)


def _is_in_checkout(real_path: str) -> bool:
    return _is_within(real_path, [_SANDBOX["checkout"]]) and not _is_within(real_path, [*_NESTED, _OURS])


def _in_copy(path: str) -> str:
    real = os.path.realpath(path)
    return _SANDBOX["copy"] + real[len(_SANDBOX["checkout"]) :] if _is_in_checkout(real) else path


class _RedirectingFinder:
    """Loads from the copy whatever another finder, such as an editable install's, finds in the checkout."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = [
            finder
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
            if hasattr(finder, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            return None
        if path is None and _needs_roots(spec):
            # The original did not need these folders, so the user's command would not find this file.
            if name == "ddp_support" and not _SANDBOX["needs_roots"]:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            _record("needs-roots", name)
        if spec.has_location and spec.origin and _in_copy(spec.origin) != spec.origin:
            file = _in_copy(spec.origin)
            return spec_from_file_location(name, file) if os.path.exists(file) else _absent(name)
        folders = list(spec.submodule_search_locations or ())
        if list(map(_in_copy, folders)) != folders:
            spec.submodule_search_locations = list(map(_in_copy, folders))
        return spec


def _needs_roots(spec: ModuleSpec) -> bool:
    """Whether a module was found only because verification puts the project's folders on the path."""
    place = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    folder = os.path.dirname(place)
    return folder in _SANDBOX["roots"] and list(map(os.path.realpath, sys.path)).count(folder) == 1


def _absent(name: str) -> ModuleSpec:
    raise ModuleNotFoundError(f"{name} is in your checkout, but not in the commit under test", name=name)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec":
        file = getattr(arguments[0], "co_filename", "")
        if os.path.basename(file) in _WATCHED:
            is_script = file == getattr(sys.modules.get("__main__"), "__file__", None)
            _record("executed", json.dumps([os.path.realpath(file), RANKS if is_script else 1]))


def _record_real_devices() -> None:
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized():
        # The machine's names, since each rank may see its own GPU as the first.
        names = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")))
        for index in range(cuda.device_count()):
            if cuda.memory_stats(index).get("allocation.all.allocated"):
                _record("devices", names.get(index, str(index)).strip())


def note_checkpoint() -> None:
    """Asks for the files of this run to be kept, so that another can resume from them."""
    _record("checkpoints", "saved")


def _record(name: str, line: str) -> None:
    # Not open(), which a test may have replaced with a mock.
    descriptor = os.open(
        os.path.join(_SANDBOX["records"], name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600
    )
    os.write(descriptor, line.encode() + b"\n")
    os.close(descriptor)
