"""TensorBoard, visdom, wandb and other objects that report on a run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable

from .effects import _run_alone, same
from .job import _in_lockstep, _Job, rank


class _Muted:
    """Stands in for a reporter on the ranks that do not report. Accepts any call and does nothing."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Muted:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())

    def __exit__(self, *_: Any) -> None:
        pass

    def get_logdir(self) -> Any:
        return vars(self).get("log_dir", self.logdir)

    __enter__ = __getitem__ = __call__


def _settings_of(reporter: Any) -> dict[str, Any]:
    settings = getattr(reporter, "__dict__", {})
    return {name: it for name, it in settings.items() if isinstance(it, (str, int, float))}


def main_only(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Creates a reporter on rank 0. The other ranks get one that ignores every call."""
    if not _in_lockstep():
        return create(*args, **kwargs) if rank() == 0 or _Job.mode == "one rank" else _Muted()
    reporter = _run_alone(rank() == 0, lambda: create(*args, **kwargs))
    settings = same(_settings_of(reporter))
    return reporter if rank() == 0 else _Muted(**settings)


def start_run(init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """wandb.init on rank 0. The other ranks get a disabled run with the same id, name, config and dir."""
    if not _in_lockstep():
        return init(*args, **kwargs)
    run = _run_alone(rank() == 0, lambda: init(*args, **kwargs))
    identity = {}
    with suppress(AttributeError):
        identity = {"id": run.id, "name": run.name, "config": dict(run.config)}
    identity, folder = same((identity, getattr(run, "dir", None)))
    if rank() != 0:
        run = init(*args, **{**kwargs, **identity, "mode": "disabled"})
        with suppress(TypeError):  # a checkpoint that rank 0 saves there is loaded by all
            run.__class__ = type("Run", (type(run),), {"dir": folder})
    return run
