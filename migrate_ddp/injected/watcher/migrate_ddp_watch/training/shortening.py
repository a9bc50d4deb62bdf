"""Shortens a run, alike on both sides, so that a few steps reach validation, a checkpoint and the end."""

from __future__ import annotations

import argparse
import inspect
import json
import re
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any, Iterator

from ..hooks import Function, after_import, wrap
from . import trace
from .own_files import is_called_by_project
from .trace import REQUEST

_OPTIONS = {
    "epochs": r"(n|nb?_|num_|max_|total_|end_)?(train_)?epochs|(n|nb?_|num_|max_|total_|end_)epoch",
    "interval": r"(save|val|valid|eval|test|ckpt|checkpoint|snapshot)_(\w+_)?(freq\w*|interval|every|steps)",
    "batch_size": r"((train|test|val|valid|eval)_?)?batch_?size|batch",
    "image_size": r"(load|fine|crop|base|im|img|image)_?size|(train|val)_(ps|patch_?size)",
}
_FOR_WORKERS = ("num_workers", "timeout", "prefetch_factor", "persistent_workers", "multiprocessing_context")
_ENDLESS = 10**6  # a sampler with this many batches is meant never to end
_MOST_SETTINGS = 300  # a larger table is data
_shortened: set[type] = set()


def shorten_options() -> None:
    if REQUEST["limits"]:
        wrap(argparse.ArgumentParser, "parse_known_args", _parse)
    if REQUEST["limits"].get("in_files"):
        wrap(json, "load", _load)
        after_import("yaml", lambda: wrap(sys.modules["yaml"], "load", _load))


def install() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data import DataLoader

    if REQUEST["step_budget"]:
        register_optimizer_step_post_hook(_Pace().after_step)
    if REQUEST["limits"]:
        wrap(DataLoader, "__init__", _make_loader)


class _Pace:
    """Lowers the number of steps once they have used their budget of CPU time, which no other job slows."""

    began: float | None = None

    def after_step(self, *_: Any) -> None:
        now, steps = time.process_time() / sys.modules["torch"].get_num_threads(), trace.Progress.steps
        self.began = now if self.began is None else self.began
        if now - self.began > REQUEST["step_budget"] and 2 <= steps < REQUEST["steps"]:
            REQUEST["steps"] = steps
            trace.write("out of budget", steps=steps)


def _parse(parse: Function, /, *args: Any, **kwargs: Any) -> Any:
    options, rest = parse(*args, **kwargs)
    _limit(vars(options))
    return options, rest


def _limit(settings: dict[Any, Any]) -> None:
    for name, value in settings.items():
        for kind, most in REQUEST["limits"].items():
            is_number = type(value) in (int, float) and value > most
            if is_number and re.fullmatch(_OPTIONS.get(kind, ""), str(name), re.I):
                settings[name] = type(value)(most)
                trace.fact("shortened", what=f"{name} = {most}", limit=kind)


def _load(load: Function, /, *args: Any, **kwargs: Any) -> Any:
    content = load(*args, **kwargs)
    if is_called_by_project("yaml", "yacs"):
        _limit_configuration(content, depth=3)
    return content


def _limit_configuration(table: Any, depth: int) -> None:
    if not (depth and isinstance(table, dict) and len(table) < _MOST_SETTINGS):
        return
    _limit(table)
    for name, value in table.items():
        if type(value) is int and value == 1 and re.fullmatch(r"n(um)?_?gpus?", str(name), re.I):
            table[name] = REQUEST["gpus"]
            trace.fact("shortened", what=f"{name} = {table[name]}")
        _limit_configuration(value, depth - 1)


def _make_loader(initialise: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    if not sys._getframe(2).f_globals.get("__name__", "").endswith("ddp_support"):
        given = inspect.signature(initialise).bind(loader, *args, **kwargs)
        _shrink_loader(given.arguments)
        args, kwargs = given.args[1:], given.kwargs
    initialise(loader, *args, **kwargs)
    kind = type(loader.batch_sampler)
    is_the_scripts = not kind.__module__.endswith(("ddp_support", "builtins"))
    is_new = hasattr(kind, "__len__") and kind not in _shortened
    if is_the_scripts and is_new and "batches" in REQUEST["limits"]:
        with suppress(TypeError):  # a built-in type
            _shorten(kind)


def _shrink_loader(arguments: dict[str, Any]) -> None:
    """For the sizes that are written in the code or in a configuration file."""
    limits = REQUEST["limits"]
    if (arguments.get("batch_size") or 0) > limits.get("loader_batch_size", float("inf")):
        arguments["batch_size"] = limits["loader_batch_size"]
        trace.fact(
            "shortened", what=f"{arguments['batch_size']} samples in a batch", limit="loader_batch_size"
        )
    if arguments.get("num_workers") and limits.get("workers") == 0:
        for name in _FOR_WORKERS:
            arguments.pop(name, None)
        trace.fact("shortened", what="no loader workers")


def _shorten(kind: Any) -> None:
    _shortened.add(kind)
    most, whole = REQUEST["limits"]["batches"], kind.__iter__
    whole_length = getattr(kind.__len__, "whole", kind.__len__)  # a base class may be shortened already

    def length(sampler: Any) -> int:
        count: int = whole_length(sampler)
        return most if most < count < _ENDLESS else count

    def is_long(sampler: Any) -> bool:
        with suppress(TypeError, NotImplementedError):  # its sampler has no length
            return bool(most < whole_length(sampler) < _ENDLESS)
        return False

    def first_and_last(batches: Iterator[Any]) -> Iterator[Any]:
        trace.fact("shortened", what=f"{most} batches of each loader", limit="batches")
        yield from islice(batches, most - 1)
        # The last batch is the short one. A script's own sampler may take long to get there.
        yield from deque(batches, 1) if kind.__module__.startswith("torch.") else islice(batches, 1)

    vars(length)["whole"] = whole_length
    kind.__len__ = length
    kind.__iter__ = lambda it: first_and_last(iter(whole(it))) if is_long(it) else whole(it)
