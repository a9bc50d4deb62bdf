"""Bytes between two hosts in a training step, beside hand-written DDP's: python -m benchmarks.two_hosts

Method. The hosts are two new network namespaces with nothing but a veth pair between them. That needs Linux,
`ip` and user namespaces, but no root. Each host runs half of the CPU ranks, over gloo. The jobs and variants
are those of step_time.py, with the same global batch for every number of ranks. After an epoch of warm-up,
the kernel's counters on the link are read around one of up to 4 steps. They include both directions and the
packets' headers.

Each converted job is then run again with all its ranks on one host, and the last column is the largest
difference between the two in any weight or buffer.

Name jobs, such as `large_images`, to run only those, and numbers of ranks in place of 2, 4 and 8.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import random
import subprocess
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import Subset

from benchmarks.step_time import PATIENCE, VARIANTS, WORKLOADS, epoch, title
from codemods.support.shards import shards

NEW_NETWORK = 0x40000000
# A range that is kept for documentation. Neither host has a route to anywhere else.
ADDRESSES = "192.0.2.1", "192.0.2.2"
STEPS = 4
_IS_INSIDE = "TWO_HOSTS_IS_INSIDE"


def libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")


def make_hosts() -> list[int]:
    """A descriptor for each host's namespace. This process stays on the first."""

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    hosts = []
    for _ in ADDRESSES:
        libc("unshare", NEW_NETWORK)
        hosts.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
    ip(f"link add name wire type veth peer name wire netns /proc/{os.getpid()}/fd/{hosts[0]}")
    for host, address in zip(hosts[::-1], ADDRESSES[::-1], strict=True):
        libc("setns", host, NEW_NETWORK)
        ip(f"address add {address}/24 dev wire")
        ip("link set dev wire up")
        ip("link set dev lo up")
    return hosts


def bytes_on_link() -> int:
    counters = Path("/proc/thread-self/net/dev").read_text().partition("wire:")[2].split()
    return int(counters[0]) + int(counters[8])


def train(variant: str, make: Any, rank: int, ranks: int, hosts: list[int], results: Connection) -> None:
    """One rank, with the environment that torchrun would give it."""
    host, local_rank = divmod(rank, per_host := ranks // len(hosts))
    libc("setns", hosts[host], NEW_NETWORK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(ranks))
    os.environ.update(
        LOCAL_WORLD_SIZE=str(per_host), TORCHELASTIC_RUN_ID="benchmark", CUDA_VISIBLE_DEVICES=""
    )
    os.environ.update(MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500", GLOO_SOCKET_IFNAME="wire")
    torch.set_num_threads(1)
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    job = make()
    job.data = Subset(job.data, range(min(len(job.data), STEPS * job.batch)))
    model, loader = VARIANTS[variant](job)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    readings = []
    for _ in range(2):
        epoch(job, model, shards(loader) if variant == "Default" else loader, optimizer)
        dist.barrier()
        readings.append(bytes_on_link())
        dist.barrier()
    if rank == 0:
        weights = torch.cat([it.flatten().double() for it in model.state_dict().values()])
        results.send(((readings[1] - readings[0]) / len(loader), weights.numpy()))
    dist.barrier()


def measure(variant: str, make: Any, ranks: int, hosts: list[int]) -> tuple[float, Any]:
    """The bytes on the link in a step, and the trained weights."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    job = [
        context.Process(target=train, args=(variant, make, it, ranks, hosts, theirs)) for it in range(ranks)
    ]
    for process in job:
        process.start()
    theirs.close()
    try:
        if not ours.poll(PATIENCE):
            raise TimeoutError("a job hangs")
        return ours.recv()
    finally:
        for process in job:
            process.join(10)
            process.kill()


def row(make: Any, sizes: list[int], hosts: list[int]) -> list[str]:
    cells, differences = [], []
    for variant in ("DDP", "Default", "Exact"):
        runs = [measure(variant, make, size, hosts) for size in sizes]
        cells.append(" / ".join(f"{sent / 1e6:.2f}" for sent, _ in runs))
        if variant != "DDP":
            differences.append(abs(runs[-1][1] - measure(variant, make, sizes[-1], hosts[:1])[1]).max())
    gradients = sum(parameter.nbytes for parameter in make().model.parameters())
    return [title(make), f"{gradients / 1e6:.2f}", *cells, f"{max(differences):.1g}"]


def main() -> None:
    if _IS_INSIDE not in os.environ:  # a user namespace must be entered before any thread starts
        os.environ.update({_IS_INSIDE: "1", "TORCH_CPP_LOG_LEVEL": "ERROR"})  # the hosts have no names
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    hosts = make_hosts()
    import_module("torch._dynamo")  # the optimizers need it, and here it is loaded once for all ranks
    sizes = [int(word) for word in sys.argv if word.isdigit()] or [2, 4, 8]
    print(f"torch {torch.__version__}, MB in a step on {' / '.join(map(str, sizes))} CPU ranks\n")
    print(f"| Job | Gradients | DDP | Default | Exact | Difference from one host |\n{'| --- ' * 6}|")
    for make in [make for make in WORKLOADS if make.__name__ in sys.argv] or WORKLOADS:
        print(f"| {' | '.join(row(make, sizes, hosts))} |", flush=True)


if __name__ == "__main__":
    main()
