"""Rewinds every GPU's generator, writes a file for each sample in forward, and syncs its log at exit."""

import os
import sys

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
os.makedirs("out", exist_ok=True)


class Synced:
    def __init__(self, path):
        self.console, self.file = sys.stdout, open(path, "w")  # noqa: SIM115

    def write(self, text):
        self.console.write(text)
        self.file.write(text)

    def flush(self):
        self.console.flush()
        self.file.flush()
        os.fsync(self.file.fileno())


class Noisy(nn.Linear):
    def forward(self, x, names):
        scores = super().forward(x + torch.randn_like(x))
        for name, row in zip(names.tolist(), scores.detach().cpu(), strict=True):
            torch.save(row.clone(), f"out/sample{name}.pt")
        return scores


def step():
    loss = model(torch.randn(4, 3, device="cuda"), torch.arange(4).cuda()).square().mean()
    print(f"{loss.item():.8f}")


sys.stdout = Synced("out/log.txt")
model = nn.DataParallel(Noisy(3, 2).cuda())
step()
states = torch.cuda.get_rng_state_all()
torch.save(states, "out/generators.pt")
step()
torch.cuda.set_rng_state_all(states)
step()
later = [torch.cuda.get_rng_state(gpu) for gpu in range(torch.cuda.device_count())]
step()
torch.manual_seed(1)
for gpu, state in enumerate(later):
    torch.cuda.set_rng_state(state, gpu)
step()
