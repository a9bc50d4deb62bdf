"""Step time of a converted program, against hand-written DDP and Accelerate: python benchmarks/step_time.py

Method. Each variant is a job of two CPU ranks with one thread each, over gloo on 127.0.0.1. All train the
same models with SGD on the same global batch size.

- DDP: DistributedDataParallel and DistributedSampler, with a share of the batch and the workers on each rank.
- Control: the same again, in processes of its own. Its distance from 1 is the noise of the method.
- Default and Exact: the DataParallel loop with the helpers of `codemods.support`, as the rules write it.
- Accelerate: `Accelerator.prepare`, sized like DDP. It is left out if it is not installed.

The jobs take turns at two short epochs each, in rotating order, so that other load on the machine hits all
alike. A step is their wall time over their number of batches, loading and worker start included. Where a
process lands in memory moves its speed by a few hundredths, so all jobs are started anew several times, each
time with one round of warm-up. Times are medians of the rounds, and ratios medians of each round's ratio to
DDP. Freed memory is kept for reuse, as CUDA's allocator does: glibc's own choice of when to return it moves a
step by a tenth, and depends on what a process has imported. Real GPUs will give other figures.

The classifier returns one row of scores for a sample, and segmentation one for each pixel. Text is padded to
the longest sample of its batch. Mixup blends the samples of a batch, which hand-written DDP does within each
rank's share. The loader-bound job spends most of its time on augmentation. The job with large images has
ImageNet's batches and next to no model, which is how the host sees a fast GPU.

Name jobs, such as `large_images`, to run only those. With `--scaling` it runs each job once on 2, 4 and 8
ranks, and prints the bytes that a rank sends over TCP in a step, the input that it holds and its peak memory.
"""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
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

from codemods.support import loading, losses
from codemods.support.distributed import parallelize
from codemods.support.shard import gather, run
from codemods.support.shards import shards
from codemods.support.startup import setup

STARTS, ROUNDS, EPOCHS = 3, 4, 2
PATIENCE = 300  # seconds
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass
class Workload:
    model: nn.Module
    data: Any
    batch: int
    workers: int = 0
    collate: Any = None
    mixes: bool = False


def convolutions(*widths: int, stride: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width, next_width in pairwise(widths):
        layers += [nn.Conv2d(width, next_width, 3, stride, 1), nn.BatchNorm2d(next_width), nn.ReLU()]
        layers += [nn.Conv2d(next_width, next_width, 3, 1, 1), nn.BatchNorm2d(next_width), nn.ReLU()]
    return layers


def classifier() -> Workload:
    model = nn.Sequential(*convolutions(3, 48, 64, 64, stride=2), nn.Flatten(), nn.Linear(64 * 16, 10))
    return Workload(model, TensorDataset(torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,))), 256)


def mixup() -> Workload:
    return replace(classifier(), mixes=True)


def segmentation() -> Workload:
    model = nn.Sequential(*convolutions(3, 16, stride=4), nn.Conv2d(16, 21, 1), nn.Upsample(scale_factor=4))
    return Workload(model, TensorDataset(torch.randn(48, 3, 256, 256), torch.randint(21, (48, 256, 256))), 16)


def padded(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


def text() -> Workload:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    head = nn.AdaptiveAvgPool2d((1, 128)), nn.Flatten(), nn.Linear(128, 10)
    data = [(torch.randint(1000, (33 + index % 32,)), index % 10) for index in range(384)]
    return Workload(nn.Sequential(nn.Embedding(1000, 128), *layers, *head), data, 64, 2, padded)


@dataclass
class Augmented(Dataset[Any]):
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = torch.rand(1, 3, 256, 256)
        return nn.functional.interpolate(photo, (32, 32), mode="bicubic", antialias=True)[0], index % 10


def loader_bound() -> Workload:
    model = nn.Sequential(*convolutions(3, 8, stride=4), nn.Flatten(), nn.Linear(8 * 64, 10))
    return Workload(model, Augmented(1024), 128, workers=2)


class LargeImages(Dataset[Any]):
    def __len__(self) -> int:
        return 3072

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.ones(3, 224, 224), index % 1000


def large_images() -> Workload:
    model = nn.Sequential(nn.MaxPool2d(1, stride=56), nn.Flatten(), nn.Linear(3 * 16, 1000))
    return Workload(model, LargeImages(), 256, workers=2)


def own_share(job: Workload, **options: Any) -> Any:
    ranks = int(os.environ["WORLD_SIZE"])
    workers = -(-job.workers // ranks)
    return DataLoader(job.data, job.batch // ranks, num_workers=workers, collate_fn=job.collate, **options)


def by_hand(job: Workload) -> tuple[Any, Any]:
    dist.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(job.model), own_share(
        job, sampler=DistributedSampler(job.data)
    )


def exact(job: Workload) -> tuple[Any, Any]:
    setup()
    loader = loading.DataLoader(job.data, job.batch, True, num_workers=job.workers, collate_fn=job.collate)
    return parallelize(job.model), loader


def accelerated(job: Workload) -> tuple[Any, Any]:
    accelerator = import_module("accelerate").Accelerator(cpu=True)
    model, loader = accelerator.prepare(job.model, own_share(job, shuffle=True))
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    return model, loader


WORKLOADS = [classifier, mixup, segmentation, text, loader_bound, large_images]
VARIANTS = {"DDP": by_hand, "Control": by_hand, "Default": exact, "Exact": exact, "Accelerate": accelerated}


def bytes_sent() -> int:
    total = 0
    for path in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with suppress(OSError), socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as link:
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            total += struct.unpack_from("Q", info, 120)[0]  # tcpi_bytes_acked
    return total


def loss_of(job: Workload, model: Any, inputs: Any, labels: Any) -> Any:
    criterion = nn.functional.cross_entropy
    if job.mixes:
        inputs, labels, order = gather(inputs), gather(labels), torch.randperm(len(inputs))
        outputs = model(0.7 * inputs + 0.3 * inputs[order])
        return 0.7 * criterion(outputs, labels) + 0.3 * criterion(outputs, labels[order])
    if not isinstance(model, nn.DataParallel):  # written by hand
        return criterion(model(inputs), labels)
    if labels.ndim == 1:  # as in a loop that also reads the scores, for its accuracy
        return criterion(run(model, inputs), gather(labels))
    return losses.loss(criterion, losses.run_apart(model, inputs), labels)


def epoch(job: Workload, model: Any, loader: Any, optimizer: Any) -> tuple[float, ...]:
    """Seconds and bytes sent for one step on this rank, and the bytes of its input and of its peak memory."""
    sent, start = bytes_sent(), time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss_of(job, model, inputs, labels).backward()
        optimizer.step()
    seconds, sent = time.perf_counter() - start, bytes_sent() - sent
    held = inputs if torch.is_tensor(inputs) else inputs.rows if inputs.whole is None else inputs.whole
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds / len(loader), sent / len(loader), held.nbytes, peak


def serve(variant: str, make: Any, rank: int, ranks: int, port: int, orders: Connection) -> None:
    """One rank, with the environment that torchrun would give it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), TORCHELASTIC_RUN_ID="benchmark", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loader = VARIANTS[variant](job := make())
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    while orders.recv():
        loaders = (shards(loader) if variant == "Default" else loader for _ in range(EPOCHS))
        orders.send(list(map(fmean, zip(*(epoch(job, model, it, optimizer) for it in loaders), strict=True))))


@contextmanager
def job_of(variant: str, make: Any, size: int = 2) -> Iterator[list[Connection]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks, processes, context = [], [], multiprocessing.get_context("fork")
    for rank in range(size):
        ours, theirs = multiprocessing.Pipe()
        processes.append(context.Process(target=serve, args=(variant, make, rank, size, port, theirs)))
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


def measure(ranks: list[Connection]) -> list[float]:
    """The largest of the ranks' figures."""
    for rank in ranks:
        rank.send(True)
    if not all(rank.poll(PATIENCE) for rank in ranks):
        raise TimeoutError("a job hangs")
    return list(map(max, zip(*(rank.recv() for rank in ranks), strict=True)))


def rotated(names: list[str], turn: int) -> list[str]:
    return names[turn % len(names) :] + names[: turn % len(names)]


def title(make: Any) -> str:
    return f"{make.__name__.replace('_', ' ').capitalize()}, batch {make().batch}"


def timing(makers: list[Any]) -> Iterator[list[str]]:
    names = [name for name in VARIANTS if name != "Accelerate" or find_spec("accelerate")]
    yield ["Job", "DDP step", *(f"{name} / DDP" for name in names[1:])]
    for make in makers:
        rounds = []
        for start in range(STARTS):
            with ExitStack() as running:
                jobs = {name: running.enter_context(job_of(name, make)) for name in rotated(names, start)}
                rounds += [{n: measure(jobs[n])[0] for n in rotated(names, turn)} for turn in range(ROUNDS)]
        ratios = (f"{median(it[name] / it['DDP'] for it in rounds):.2f}" for name in names[1:])
        yield [title(make), f"{median(it['DDP'] for it in rounds) * 1000:.0f} ms", *ratios]


def scaling(makers: list[Any]) -> Iterator[list[str]]:
    """Each cell is in MB, for 2, 4 and 8 ranks."""
    yield ["Job", "Variant", "Sent in a step", "Input held", "Peak memory"]
    for make, name in product(makers, ("DDP", "Default", "Exact")):
        figures = []
        for size in (2, 4, 8):
            with job_of(name, make, size) as ranks:
                figures.append(measure(ranks)[1:])
        cells = (
            " / ".join(f"{it / 1e6:.{int(it < 1e8)}f}" for it in row) for row in zip(*figures, strict=True)
        )
        yield [title(make), name, *cells]


def main() -> None:
    faulthandler.enable()
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    import_module("torch._dynamo")  # the optimizers need it, and here it is loaded once for all ranks
    print(f"torch {torch.__version__}, CPU ranks on {os.cpu_count()} cores\n")
    makers = [make for make in WORKLOADS if make.__name__ in sys.argv] or WORKLOADS
    header = next(rows := (scaling if "--scaling" in sys.argv else timing)(makers))
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
