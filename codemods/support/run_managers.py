"""Hydra and Sacred: one run, with one folder and one log, which rank 0 makes."""

from __future__ import annotations

import datetime
import functools
import os
import sys
from typing import Any, Callable

from .effects import once, same
from .exchange import _exchange
from .job import _in_lockstep, rank
from .trackers import _Muted, _settings_of


def _next_hydra_job(config: Any = None) -> Any:
    """Gives every rank the settings, working directory and `${now:}` of rank 0's job. None ends the jobs."""
    state = sys.modules["hydra.core.hydra_config"].HydraConfig.instance()
    job = config, state.cfg, os.getcwd(), datetime.datetime.now()
    shared, hydra_config, folder, now = _exchange("a Hydra job", job if rank() == 0 else None)[0]
    if rank() != 0:
        os.chdir(folder)
        state.cfg, config = hydra_config, shared
        sys.modules["hydra.core.utils"].setup_globals()
        os.environ.update(hydra_config.hydra.job.env_set if config is not None else {})
    if register := getattr(sys.modules["omegaconf"].OmegaConf, "register_new_resolver", None):
        register("now", lambda pattern: now.strftime(pattern), use_cache=True, replace=True)
    return config


def hydra_on_rank_zero(hydra_main: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `hydra.main(...)`. Hydra runs on rank 0, and all ranks call the function with its settings."""

    def decorate(function: Any) -> Any:
        unfinished = []

        def run(config: Any) -> Any:
            unfinished.append(config)
            result = function(_next_hydra_job(config))
            unfinished.pop()
            return result

        @functools.wraps(function)
        def main(*args: Any, **kwargs: Any) -> Any:
            if args or kwargs or not _in_lockstep():
                return plain(*args, **kwargs)
            if rank() != 0:
                while (config := _next_hydra_job()) is not None:  # --multirun has several, and --help none
                    function(config)
                return None
            try:
                return shared()
            finally:
                if not unfinished:
                    _next_hydra_job()

        task: Any = functools.update_wrapper(functools.partial(run), function)
        task.__code__ = function.__code__  # Hydra looks for the settings beside this code's file
        plain, shared = hydra_main(function), hydra_main(task)
        return main

    return decorate


def _observe_on_rank_zero(observer: Any) -> Any:
    """Its stand-in on the other ranks learns the run's id, and attributes such as `dir`."""
    own: Any = observer if rank() == 0 else _Muted(priority=observer.priority)
    start = type(observer).started_event

    def started_event(**event: Any) -> Any:
        run_id = once(start, observer, **event)
        vars(own).update(same(_settings_of(observer)))
        return run_id

    own.started_event = started_event
    return own


def sacred_on_rank_zero(experiment: Any) -> Any:
    """For Sacred's `Experiment(...)`. Only rank 0's observers record, also those of `-F` and `-m`."""
    create_run = experiment._create_run

    def create(*args: Any, **kwargs: Any) -> Any:
        run = create_run(*args, **kwargs)
        if _in_lockstep():
            run.observers = [_observe_on_rank_zero(observer) for observer in run.observers]
        return run

    experiment._create_run = create
    return experiment
