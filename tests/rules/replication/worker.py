"""The process with two virtual GPUs that all these tests share, so that torch is imported once.

It reads `[function, *arguments]` as a line of JSON, and answers with the function's result.
"""

import contextlib
import copy
import io
import json
import os
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path

import torch


def load(folder):
    """Runs the folder's model.py, and returns its variables."""
    os.chdir(folder)
    sys.path.insert(0, folder)
    torch.manual_seed(0)
    try:
        return runpy.run_path("model.py", run_name="__main__")
    finally:
        sys.path.remove(folder)
        for path in Path(folder).glob("*.py"):
            sys.modules.pop(path.stem, None)


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def program_error(folder):
    return error_of(lambda: load(folder))


def result_and_error(folder):
    """A program's `result`, and the error of its `model` under DataParallel."""
    program = load(folder)
    batch = program.get("batch", torch.ones(4, 2).cuda())
    error = error_of(lambda: torch.nn.DataParallel(program["model"].cuda())(batch))
    return {"result": repr(program["result"]), "error": error}


def train_step(case, device, wrap=lambda model: model):
    torch.manual_seed(0)
    model = case().to(device)
    output = wrap(model)(torch.randn(6, 4).to(device))
    if output.requires_grad:
        output.square().sum().backward()
    gradients = {name: p.grad if p.grad is not None else p * 0 for name, p in model.named_parameters()}
    return {"output": output, "gradients": gradients, "state": dict(model.state_dict())}


def wrap_and_use_once(model):
    """A replica must leave nothing behind that breaks the next call, or a copy of the model."""
    wrapped = torch.nn.DataParallel(model)
    wrapped(torch.zeros(6, 4).cuda())
    copy.deepcopy(model)
    return wrapped


def differences(expected, wrapped_before, wrapped_after, unwrapped_after):
    def difference(run, **tolerance):
        return error_of(lambda: torch.testing.assert_close(run(), expected, check_device=False, **tolerance))

    return {
        "wrapped before": difference(wrapped_before),
        "wrapped after": difference(wrapped_after),
        "unwrapped after": difference(unwrapped_after, rtol=0, atol=0),
    }


def compare_modules(before, after):
    device = "cuda:0" if error_of(lambda: train_step(before, "cpu")) else "cpu"
    return differences(
        expected=train_step(before, device),
        wrapped_before=partial(train_step, before, "cuda:0", torch.nn.DataParallel),
        wrapped_after=partial(train_step, after, "cuda:0", wrap_and_use_once),
        unwrapped_after=partial(train_step, after, device),
    )


def compare_functions(before, after):
    def run(case, parallel):
        torch.manual_seed(0)
        return case(parallel, torch.randn(6, 4).cuda())

    return differences(
        expected=run(before, False),
        wrapped_before=partial(run, before, True),
        wrapped_after=partial(run, after, True),
        unwrapped_after=partial(run, after, False),
    )


def compare_samples(before_folder, after_folder):
    """For each case of a sample, how it differs from the unwrapped original. Empty means equal."""
    before, after = load(before_folder), load(after_folder)
    return {
        name: (compare_modules if isinstance(case, type) else compare_functions)(case, after[name])
        for name, case in before.items()
        if name.startswith(("Case", "case_"))
    }


if __name__ == "__main__":
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                answer = {"value": globals()[function](*arguments)}
        except Exception:
            answer = {"traceback": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
