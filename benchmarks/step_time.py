"""Step time of a converted program, against hand-written DDP and Accelerate: python benchmarks/step_time.py

Method. Each variant is a job of two CPU ranks with one thread each, over gloo on 127.0.0.1. All train the
same models with SGD on the same global batch size.

- DDP: DistributedDataParallel and DistributedSampler, with half the batch and half the workers on each rank.
- Control: the same again, in processes of its own. Its distance from 1 is the noise of the method.
- Sharded and Exact: the DataParallel loop with the helpers of `codemods.support`, as the rules write it.
- Accelerate: `Accelerator.prepare`, sized like DDP. It is left out if it is not installed.

The jobs take turns at two short epochs each, in rotating order, so that other load on the machine hits all
alike. A step is their wall time over their number of batches, loading and worker start included. Where a
process lands in memory moves its speed by a few hundredths, so all jobs are started anew several times, each
time with one round of warm-up. Times are medians of the rounds, and ratios medians of each round's ratio to
DDP. Bytes are the mean of those that both ranks sent over TCP, as Linux counts them. Freed memory is kept for
reuse, as CUDA's allocator does: glibc's own choice of when to return it moves a step by a tenth, and depends
on what a process has imported. Real GPUs will give other figures.

The classifier and the transformer return one row of scores for a sample. The dense model returns one for
each pixel. The loader-bound job spends most of its time on augmentation, in two workers. Each job runs at
two batch sizes, since much of the extra work is the same for any batch. The job with large images has
ImageNet's batches and next to no model, which is how the host sees a fast GPU.

Name jobs, such as `large_images`, to run only those.
"""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, pairwise, product
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from codemods.support import loading
from codemods.support.shards import Shards
from codemods.support.startup import setup
from codemods.support.wrapper import parallelize

RANKS = 2
STARTS, ROUNDS, EPOCHS = 10, 5, 2
PATIENCE = 120  # seconds
SCALES = 1, 4
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass
class Workload:
    model: nn.Module
    data: Any
    batch: int
    workers: int = 0
    starts: int = STARTS


def convolutions(*widths: int, stride: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width, next_width in pairwise(widths):
        layers += [nn.Conv2d(width, next_width, 3, stride, 1), nn.BatchNorm2d(next_width), nn.ReLU()]
        layers += [nn.Conv2d(next_width, next_width, 3, 1, 1), nn.BatchNorm2d(next_width), nn.ReLU()]
    return layers


def classifier(scale: int) -> Workload:
    model = nn.Sequential(*convolutions(3, 48, 64, 64, stride=2), nn.Flatten(), nn.Linear(64 * 16, 10))
    data = TensorDataset(torch.randn(256 * scale, 3, 32, 32), torch.randint(10, (256 * scale,)))
    return Workload(model, data, 64 * scale)


def dense_output(scale: int) -> Workload:
    model = nn.Sequential(*convolutions(3, 32, 64, stride=1), nn.Conv2d(64, 21, 1))
    data = TensorDataset(torch.randn(32 * scale, 3, 40, 40), torch.randint(21, (32 * scale, 40, 40)))
    return Workload(model, data, 8 * scale)


def transformer(scale: int) -> Workload:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Flatten(), nn.Linear(64 * 128, 10))
    data = TensorDataset(torch.randint(1000, (32 * scale, 64)), torch.randint(10, (32 * scale,)))
    return Workload(model, data, 8 * scale)


@dataclass
class Augmented(Dataset[Any]):
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = torch.rand(1, 3, 256, 256)
        return nn.functional.interpolate(photo, (32, 32), mode="bicubic", antialias=True)[0], index % 10


def loader_bound(scale: int) -> Workload:
    model = nn.Sequential(*convolutions(3, 8, stride=4), nn.Flatten(), nn.Linear(8 * 64, 10))
    return Workload(model, Augmented(256 * scale), 32 * scale, workers=2)


class LargeImages(Dataset[Any]):
    def __len__(self) -> int:
        return 3072

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.ones(3, 224, 224), index % 1000


def large_images(scale: int) -> Workload:
    model = nn.Sequential(nn.MaxPool2d(1, stride=56), nn.Flatten(), nn.Linear(3 * 16, 1000))
    return Workload(model, LargeImages(), 64 * scale, workers=2, starts=2)


def by_hand(job: Workload) -> tuple[Any, Any]:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    sampler: Any = DistributedSampler(job.data)
    loader = DataLoader(job.data, job.batch // RANKS, sampler=sampler, num_workers=job.workers // RANKS)
    return nn.parallel.DistributedDataParallel(job.model), loader


def exact(job: Workload) -> tuple[Any, Any]:
    setup()
    loader = loading.DataLoader(job.data, job.batch, shuffle=True, num_workers=job.workers)
    return parallelize(job.model), loader


def sharded(job: Workload) -> tuple[Any, Any]:
    model, loader = exact(job)
    return model, Shards(loader, model)


def accelerated(job: Workload) -> tuple[Any, Any]:
    loader = DataLoader(job.data, job.batch // RANKS, shuffle=True, num_workers=job.workers // RANKS)
    model, loader = import_module("accelerate").Accelerator(cpu=True).prepare(job.model, loader)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    return model, loader


WORKLOADS = [*product((classifier, dense_output, transformer, loader_bound), SCALES), (large_images, 4)]
VARIANTS = {"DDP": by_hand, "Control": by_hand, "Sharded": sharded, "Exact": exact, "Accelerate": accelerated}


def bytes_sent() -> int:
    total = 0
    for path in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with suppress(OSError), socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as link:
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            total += struct.unpack_from("Q", info, 120)[0]  # tcpi_bytes_acked
    return total


def epoch(model: Any, loader: Any, optimizer: Any) -> tuple[float, float]:
    """Seconds and bytes for one step on this rank."""
    sent, start = bytes_sent(), time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        if isinstance(loader, Shards):
            loss = loader.loss(nn.functional.cross_entropy, loader.run(model, inputs), labels)
        else:
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    return (time.perf_counter() - start) / len(loader), (bytes_sent() - sent) / len(loader)


def serve(variant: str, workload: int, rank: int, port: int, orders: Connection) -> None:
    """One rank, with the environment that torchrun would give it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="")
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), TORCHELASTIC_RUN_ID="benchmark", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    make, scale = WORKLOADS[workload]
    model, loader = VARIANTS[variant](make(scale))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    while orders.recv():
        seconds, sent = zip(*(epoch(model, loader, optimizer) for _ in range(EPOCHS)), strict=True)
        orders.send((fmean(seconds), fmean(sent)))


@contextmanager
def job_of(variant: str, workload: int) -> Iterator[list[Connection]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks, processes, context = [], [], multiprocessing.get_context("fork")
    for rank in range(RANKS):
        ours, theirs = multiprocessing.Pipe()
        processes.append(context.Process(target=serve, args=(variant, workload, rank, port, theirs)))
        processes[-1].start()
        theirs.close()
        ranks.append(ours)
    try:
        measure(ranks)
        yield ranks
    finally:
        for line in ranks:
            with suppress(OSError):
                line.send(False)
        for process in processes:
            process.join(10)
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGABRT)  # faulthandler then shows where it hangs


def measure(ranks: list[Connection]) -> tuple[float, float]:
    for rank in ranks:
        rank.send(True)
    if not all(rank.poll(PATIENCE) for rank in ranks):
        raise TimeoutError("a job hangs")
    seconds, sent = zip(*(rank.recv() for rank in ranks), strict=True)
    return max(seconds), sum(sent)


def rotated(names: list[str], turn: int) -> list[str]:
    return names[turn % len(names) :] + names[: turn % len(names)]


def row(names: list[str], workload: int) -> list[str]:
    make, scale = WORKLOADS[workload]
    rounds = []
    for start in range(make(scale).starts):
        with ExitStack() as running:
            jobs = {name: running.enter_context(job_of(name, workload)) for name in rotated(names, start)}
            rounds += [{name: measure(jobs[name]) for name in rotated(names, turn)} for turn in range(ROUNDS)]
    return [
        f"{make.__name__.replace('_', ' ').capitalize()}, batch {make(scale).batch}",
        f"{median(r['DDP'][0] for r in rounds) * 1000:.1f} ms",
        *(f"{median(r[name][0] / r['DDP'][0] for r in rounds):.2f}" for name in names[1:]),
        *(f"{fmean(r[name][1] for r in rounds) / 1000:,.0f}" for name in names if name != "Control"),
    ]


def main() -> None:
    faulthandler.enable()
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    import_module("torch._dynamo")  # the optimizers need it, and here it is loaded once for all ranks
    names = [name for name in VARIANTS if name != "Accelerate" or find_spec("accelerate")]
    header = [
        "Job",
        "DDP step",
        *(f"{n} / DDP" for n in names[1:]),
        *(f"{n}, kB" for n in names if n != "Control"),
    ]
    print(f"torch {torch.__version__}, {RANKS} CPU ranks on {os.cpu_count()} cores\n")
    chosen = (k for k, (make, _) in enumerate(WORKLOADS) if make.__name__ in sys.argv or not sys.argv[1:])
    for cells in chain([header, ["---"] * len(header)], (row(names, k) for k in chosen)):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
