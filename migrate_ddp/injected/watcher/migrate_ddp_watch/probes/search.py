"""Searches for arguments with which a class runs: best first, by how much of its code a guess reaches."""

from __future__ import annotations

import heapq
import inspect
import itertools
import os
import pickle
import re
import time
import traceback
from typing import Any, Callable, Iterator

from .importing import class_at
from .trials import Recipe, Trial

_SECONDS = 30
_TRIALS_AFTER_SUCCESS = 30


def starting_points(target: dict[str, Any], folder: str) -> Iterator[Recipe]:
    """Yields the first recipes to try: recorded calls, then defaults, then calls in the source."""
    for path, name in target["builders"]:
        if os.path.exists(file := os.path.join(folder, f"{name}.call")):
            with open(file, "rb") as stream:
                record = pickle.load(stream)
            slots = {
                f"{stage}.{key}": ["recorded", file, stage, key] for stage in record for key in record[stage]
            }
            yield {"class": [path, name], "source": ["a recorded call"], **slots}
    for path, name in target["builders"]:
        yield {"class": [path, name]}
        for call in (call for call in target["calls"] if call["class"] == name):
            names = list(inspect.signature(class_at(path, name).__init__).parameters)[1:]
            by_position = {str(index): parameter for index, parameter in enumerate(names)}
            slots = {
                f"build.{by_position.get(key, key)}": ["literal", it] for key, it in call["arguments"].items()
            }
            yield {"class": [path, name], "source": ["a call in the project"], **slots}


def _neighbours(trial: Trial) -> Iterator[Recipe]:
    """Yields the trial's recipe with one guess changed. Arguments in the traceback's lines come first."""
    frames = traceback.extract_tb(trial.error.__traceback__) if trial.error else []
    own = (frame.line or "" for frame in frames if frame.filename.startswith(os.getcwd()))
    words = set(re.findall(r"\w+", " ".join(own)))
    slots = list(reversed(trial.alternatives))
    suspects = [slot for slot in slots if slot.rpartition(".")[2] in words]
    for group in (["device"] * ("device" in str(trial.error)), suspects, slots):
        for rank in range(max((len(trial.alternatives[slot]) for slot in group), default=0)):
            for slot in group:
                for guess in trial.alternatives[slot][rank : rank + 1]:
                    # Inputs that were guessed to fit one module need not fit another.
                    keep = {key: it for key, it in trial.recipe.items() if not _depends_on(key, it, slot)}
                    yield {**keep, slot: guess}
                    twins = [key for key in slots if trial.recipe[key] == trial.recipe[slot] != ["default"]]
                    yield {**trial.recipe, **dict.fromkeys([slot, *twins], guess)}


def _depends_on(slot: str, guess: list[Any], changed: str) -> bool:
    return changed.startswith("build.") and slot.startswith("call.") and guess[0] == "tensor"


def best_trial(target: dict[str, Any], starts: list[Recipe], attempt: Callable[[Recipe], Trial]) -> Trial:
    """Returns the successful trial that ran most changed statements, or else the one that got furthest."""

    def score(trial: Trial) -> tuple[int, int]:
        if trial.error:
            return 0, len(trial.reached)
        return 1, -len(trial.missed(target["path"], target["changed"]))

    queue: list[tuple[int, int, int, Iterator[Recipe]]] = [(-2, 0, 0, iter(starts))]
    order, deadline, trials_left = itertools.count(1), time.monotonic() + _SECONDS, _TRIALS_AFTER_SUCCESS
    tried: set[str] = set()
    outcomes: set[Any] = set()
    best = None
    while queue and trials_left and (best is None or (score(best) != (1, 0) and time.monotonic() < deadline)):
        recipe = next(queue[0][-1], None)
        if recipe is None:
            heapq.heappop(queue)
        elif (key := repr(sorted(recipe.items()))) not in tried:
            tried.add(key)
            trial = attempt(recipe)
            tried.add(repr(sorted(trial.recipe.items())))
            best = trial if best is None or score(trial) > score(best) else best
            trials_left -= not best.error
            if (outcome := (score(trial), re.sub(r"\d+", "", str(trial.error))[:60])) not in outcomes:
                outcomes.add(outcome)
                heapq.heappush(queue, (-score(trial)[0], -score(trial)[1], next(order), _neighbours(trial)))
    assert best is not None
    return best
