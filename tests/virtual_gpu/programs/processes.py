"""Run on four virtual GPUs. Narrows them down and starts children in the ways that training code does."""

import os
import subprocess
import sys

import torch
import torch.multiprocessing as mp


def spawned(rank, shared):
    assert torch.cuda.device_count() == 2
    assert shared.device == torch.device("cuda:0")
    shared += 1
    torch.ones(1, device="cuda:1")


if __name__ == "__main__":
    # Until a program seeds them, the GPUs draw different numbers.
    assert len({generator.initial_seed() for generator in torch.cuda.default_generators}) == 4

    for setting, count in (("", 0), ("-1", 0), ("2,7,1", 1), ("1,1", 0), ("0,1,2,3,4", 4), ("3,1", 2)):
        os.environ["CUDA_VISIBLE_DEVICES"] = setting
        torch.manual_seed(0)
        assert (torch.cuda.device_count(), torch.cuda.is_initialized()) == (count, False)

    # This starts the driver, which never reads the variable again.
    assert torch.cuda.is_available() and not torch.cuda.is_initialized()
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    shared = torch.zeros(1).cuda() * 2
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    mp.spawn(spawned, (shared,))
    assert shared.item() == 1

    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    assert torch.cuda.device_count() == 2
    child = "import torch; assert torch.cuda.device_count() == 3"
    subprocess.run([sys.executable, "-c", child], env={**os.environ, "PYTHONPATH": "."}, check=True)
