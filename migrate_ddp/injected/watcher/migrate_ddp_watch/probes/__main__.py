"""Probes the classes that `migrate_ddp.verify.probes` asks for, and writes a line of JSON for each."""

from __future__ import annotations

import json
import os
from typing import Any

import torch

from .guesses import Guess, like
from .importing import class_at
from .measuring import measure
from .search import best_trial, starting_points
from .trials import FAILURES, Recipe, Trial, describe, time_limit


def _built_from(recipe: Recipe) -> str:
    kinds = [guess[0] for slot, guess in recipe.items() if slot.startswith("build.")]
    source = recipe.get("source", ["its defaults" if set(kinds) <= {"default"} else "guessed arguments"])[0]
    return str(source) + ", with stand-in layers" * ("'layer'" in repr(list(recipe.values())))


def _probe(target: dict[str, Any], request: dict[str, Any], outputs: list[Guess]) -> dict[str, Any]:
    def attempt(recipe: Recipe) -> Trial:
        return Trial(recipe, request["defaults"], outputs).run()

    try:
        with time_limit(300):
            class_at(target["path"], target["name"])
            starts = list(starting_points(target, os.path.dirname(request["answers"])))
    except FAILURES as error:
        if target["recipe"]:
            return {"error": describe(error), "replica_error": ""}
        return {"unbuilt": f"Its file could not be imported: {describe(error)}"}
    trial = attempt(target["recipe"]) if target["recipe"] else best_trial(target, starts, attempt)
    answer = {"error": describe(trial.error), "replica_error": ""} if trial.error else measure(trial)
    if answer["error"] and not target["recipe"]:
        return {"unbuilt": f"No arguments were found with which it runs. The best try gave {answer['error']}"}
    outputs.append(like(trial.result))
    return {
        **answer,
        "recipe": trial.recipe,
        "built_from": _built_from(trial.recipe),
        "missed": trial.missed(target["path"], target["changed"]),
        "files": sorted({file for file, _, _ in trial.reached}),
    }


def main() -> None:
    with open(os.environ["MIGRATE_DDP_PROBES"], encoding="ascii") as file:
        request = json.load(file)
    torch.cuda.init()  # before an imported file can set CUDA_VISIBLE_DEVICES
    torch.backends.cudnn.allow_tf32 = False
    outputs: list[Guess] = []  # one class's output is tried as the input of later ones
    for index, target in enumerate(request["targets"]):
        answer = _probe(target, request, outputs)
        with open(request["answers"], "a", encoding="ascii") as file:
            print(json.dumps({"index": index, **answer}), file=file)


main()
