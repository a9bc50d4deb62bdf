"""Each case uses a loader and returns what it saw. A rank runs it with torch's loader and ours."""

import itertools
import json
import multiprocessing
import random
import re
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from codemods.support import effects, loading
from codemods.support.distributed import parallelize
from codemods.support.job import rank
from codemods.support.startup import setup

CASES = {}
LOADS = multiprocessing.Value("i")
Pair = namedtuple("Pair", "first second")


def case(shared):
    """`shared` says whether the ranks after the first should load nothing."""
    return lambda function: CASES.setdefault(function.__name__, (function, shared))[0]


class Noisy(data.Dataset):
    """Each sample depends on the worker's seeds, its id and all that it has loaded before."""

    def __init__(self, broken=()):
        self.calls, self.broken = 0, broken

    def __len__(self):
        return 14

    def __getitem__(self, index):
        with LOADS.get_lock():
            LOADS.value += 1
        self.calls += 1
        if index in self.broken:
            raise KeyError(f"sample {index}")
        worker = getattr(data.get_worker_info(), "id", -1)
        return torch.tensor([index, worker, self.calls, random.random(), np.random.rand(), torch.rand(())])


def take(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


@case(shared=True)
def epochs_through_a_model(kind):
    loader, model = kind(Noisy(), 3, True, num_workers=2), parallelize(torch.nn.Linear(6, 1))
    seen = [len(loader), loader.batch_size, len(loader.dataset), isinstance(loader, data.DataLoader)]
    for batch in itertools.chain(loader, loader):
        model(batch.mul_(2)).sum().backward()
        seen.append(batch.tolist())
    return seen, model.module.weight.grad.tolist()


@case(shared=True)
def sampler_that_draws_between_steps(kind):
    class Lazy:
        drawn = 0

        def __iter__(self):
            for self.drawn in range(7):
                yield random.sample(range(14), random.randint(1, 3))

    sampler = Lazy()
    loader = kind(Noisy(), batch_sampler=sampler, num_workers=1)
    return [(batch.tolist(), random.random()) for batch in loader], sampler.drawn


@case(shared=True)
def persistent_workers_and_early_breaks(kind):
    loader = kind(Noisy(), 2, True, num_workers=2, persistent_workers=True, pin_memory=True)
    return [take(loader, count) for count in (1, None, 3, 0, 2)]


@case(shared=True)
def several_iterators(kind):
    loader = kind(Noisy(), None, True, num_workers=1)
    first, second = iter(loader), iter(loader)
    with torch.inference_mode():
        return [take(first, 1) + take(second, 2) for _ in range(8)], len(first)


@case(shared=True)
def errors_in_the_dataset(kind):
    batches, seen = iter(kind(Noisy(broken=(0, 7)), 3, num_workers=2)), []
    for _ in range(5):
        try:
            seen.append(next(batches).tolist())
        except KeyError as error:
            seen.append(str(error)[-12:])
    return seen, take(batches)


@case(shared=True)
def batches_of_any_form(kind):
    def collate(samples):
        x = torch.stack(samples)
        image = torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
        others = [
            x.numpy().copy(),
            "text",
            None,
            x.bool(),
            x.bfloat16(),
            x[:0].clone(),
            x.sum(),
            x.to_sparse(),
        ]
        return {"views": Pair(x, x.t()[1:]), "image": image, "others": others}

    seen = []
    for batch in kind(Noisy(), 7, num_workers=1, collate_fn=collate):
        batch["views"].first.add_(1)
        seen.append([repr(batch), batch["image"].stride(), batch["image"].sum().item()])
    return seen


def widened(samples):
    return torch.stack(samples).repeat(1, 1000)


@case(shared=True)
def large_batches_that_each_rank_edits(kind):
    seen = []
    for pinned in (False, True):
        for batch in kind(Noisy(), 7, collate_fn=widened, num_workers=1, pin_memory=pinned):
            batch.add_(1 + rank())
            effects.barrier()
            seen.append(batch.double().sum().item())
            maps = Path("/proc/self/maps").read_text()
            assert kind is data.DataLoader or re.search(
                rf"(?m)^{batch.data_ptr():x}-\S+ rw-p .*/dev/shm/", maps
            )
    return seen


@case(shared=True)
def large_batches_that_are_shared_by_name(kind):
    torch.multiprocessing.set_sharing_strategy("file_system")
    sums = [batch.double().sum().item() for batch in kind(Noisy(), 7, collate_fn=widened, num_workers=1)]
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    return sums


@case(shared=True)
def subclass_that_keeps_its_iterator(kind):
    class Endless(kind):
        def __init__(self):
            super().__init__(Noisy(), batch_sampler=itertools.cycle([[1, 2], [3]]), num_workers=2)
            self.batches = super().__iter__()

        def __iter__(self):
            return (next(self.batches) for _ in range(3))

    loader = Endless()
    return take(loader), take(loader)


@case(shared=True)
def generator_and_use_on_one_rank(kind):
    generator = torch.Generator()
    loader = kind(Noisy(), 4, True, num_workers=1, generator=generator)
    return take(loader), torch.rand(1, generator=generator).item(), effects.once(take, loader, 1)


@case(shared=False)
def made_in_a_thread(kind):
    with ThreadPoolExecutor() as pool:
        return pool.submit(take, kind(Noisy(), 4, True, num_workers=2)).result()


@case(shared=True)
def slices_of_a_large_tensor(kind):
    table = torch.rand(10000, 6)
    return take(kind(Noisy(), 7, num_workers=1, collate_fn=lambda samples: table[int(samples[0][0])]))


@case(shared=False)
def no_workers(kind):
    return take(kind(Noisy(), 4, True))


@case(shared=True)
def stream(kind):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return (Noisy()[index] for index in range(3 + data.get_worker_info().id))

    return take(kind(Stream(), 2, num_workers=2))


def outcome(function, kind):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    LOADS.value = 0
    seen = function(kind)
    return {"seen": [seen, random.random(), torch.rand(()).item()], "loads": LOADS.value}


if __name__ == "__main__":
    setup()
    results = {}
    for name, (function, _) in CASES.items():
        print(name, file=sys.__stderr__)  # for when a case hangs
        results[name] = [outcome(function, kind) for kind in (data.DataLoader, loading.DataLoader)]
        effects.barrier()
    Path(f"report{rank()}.json").write_text(json.dumps(results))
