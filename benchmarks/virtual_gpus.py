"""CPU time of a training step on a virtual GPU, against the plain CPU: python benchmarks/virtual_gpus.py"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time

import torch
from torch import nn

from migrate_ddp.injected.virtual_gpu import environment

ROUNDS = 3
STEPS = 10


def convolutional() -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module] = []
    for width, next_width in ((3, 32), (32, 64), (64, 128)):
        convolution = nn.Conv2d(width, next_width, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(next_width), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10)), torch.randn(32, 3, 32, 32)


def tiny_perceptron() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)), torch.randn(32, 16)


def fastest_step(model: nn.Module, batch: torch.Tensor, device: str) -> float:
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9)
    labels = torch.arange(len(batch)) % 10
    times = []
    for _ in range(STEPS):
        start = time.process_time()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch.to(device)), labels.to(device)).backward()
        optimizer.step()
        times.append(time.process_time() - start)
    return min(times)


def measure(device: str) -> dict[str, float]:
    """Each measurement needs a process of its own, since virtual GPUs cannot be taken away again."""
    plain = {**os.environ, "OMP_NUM_THREADS": "1"}
    variables = plain if device == "cpu" else environment(1, plain)
    seconds: dict[str, float] = json.loads(
        subprocess.check_output([sys.executable, __file__, device], env=variables)
    )
    return seconds


def compare() -> None:
    rounds = [(measure("cpu"), measure("cuda")) for _ in range(ROUNDS)]
    print(f"torch {torch.__version__}, one thread, the fastest of {ROUNDS * STEPS} steps")
    for name in rounds[0][0]:
        plain, virtual = (min(times[name] for times in runs) for runs in zip(*rounds, strict=True))
        print(
            f"{name}: {plain * 1000:.2f} ms plain, {virtual * 1000:.2f} ms virtual ({virtual / plain:.2f}x)"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        workloads = convolutional, tiny_perceptron
        print(json.dumps({make.__name__: fastest_step(*make(), sys.argv[1]) for make in workloads}))
    else:
        compare()
