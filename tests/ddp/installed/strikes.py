"""Strikes chosen ranks at step 2 with a signal or a lack of memory, as STRIKE says."""

import os
import signal
import sys

import torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it


def strike(place, step):
    places, blow, ranks = os.environ["STRIKE"].split()
    if step != 2 or place not in places.split(",") or os.environ.get("RANK", "0") not in ranks:
        return
    if blow == "memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if "PAUSE" in os.environ:
        sys.modules["ddp_support"]._Signals.PATIENCE = 0.2
    os.kill(os.getpid(), signal.Signals[blow])


class Strike(torch.nn.Module):
    step = 0

    def forward(self, x):
        strike("forward", self.step)
        x.register_hook(lambda _: strike("backward", self.step))
        return x


class Slow:
    def __reduce__(self):
        strike("save", 2)
        return set, ()


class Fatal(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        strike("load", index // 8)
        return torch.ones(4).double()
