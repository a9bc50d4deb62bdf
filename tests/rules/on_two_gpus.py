"""`on_two_gpus.py BEFORE AFTER` runs each case of two versions of a sample, and prints what happened as JSON.

A case is a module class whose name starts with `Case`. It takes a batch of rows of four numbers.
"""

import copy
import json
import runpy
import sys
from pathlib import Path

import torch


def load(path):
    sys.path.insert(0, str(Path(path).parent))
    return {name: value for name, value in runpy.run_path(path).items() if name.startswith("Case")}


def run(case, device, prepare=lambda model: model):
    torch.manual_seed(0)
    model = case().to(device)
    output = prepare(model)(torch.randn(6, 4).to(device))
    if output.requires_grad:
        output.square().sum().backward()
    gradients = {name: p.grad if p.grad is not None else p * 0 for name, p in model.named_parameters()}
    return {"output": output, "gradients": gradients, "state": dict(model.state_dict())}


def fault(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def compare(before, after):
    device = "cpu" if not fault(lambda: run(before, "cpu")) else "cuda:0"
    expected = run(before, device)

    def differs(case, device, prepare=lambda model: model, **tolerance):
        return fault(
            lambda: torch.testing.assert_close(
                run(case, device, prepare), expected, check_device=False, **tolerance
            )
        )

    def twice(model):
        wrapped = torch.nn.DataParallel(model)
        wrapped(torch.zeros(6, 4).cuda())
        copy.deepcopy(model)
        return wrapped

    return {
        "before": differs(before, "cuda:0", torch.nn.DataParallel),
        "after": differs(after, "cuda:0", twice),
        "one device": differs(after, device, rtol=0, atol=0),
    }


if __name__ == "__main__":
    originals, rewritten = map(load, sys.argv[1:])
    print(json.dumps({name: compare(case, rewritten[name]) for name, case in originals.items()}))
