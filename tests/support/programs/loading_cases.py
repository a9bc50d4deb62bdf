"""Each case uses a loader and returns what it saw. A rank runs it with torch's loader and ours."""

import contextlib
import itertools
import json
import multiprocessing
import random
import re
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils import data

from codemods.support import effects, loading
from codemods.support.job import rank
from codemods.support.startup import setup
from codemods.support.wrapper import parallelize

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
    return [(batch.tolist(), random.random(), sampler.drawn) for batch in loader]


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
def large_batches_where_a_rank_cannot_map_them(kind):
    failure = mock.patch.object(torch.UntypedStorage, "from_file", side_effect=RuntimeError)
    with failure if rank() == 1 else contextlib.nullcontext():
        loader = kind(Noisy(), 7, collate_fn=widened, num_workers=1)
        return [batch.double().sum().item() for batch in loader]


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
def after_use_on_one_rank(kind):
    loader, seen = kind(Noisy(), 4, num_workers=1, generator=torch.Generator()), []
    other = kind(Noisy(), 2, num_workers=1, generator=torch.Generator())
    if rank() == 0:
        seen = take(other, 2)
    effects.barrier()
    return seen, effects.once(take, other, 1)[0][0][0], take(loader)


@case(shared=False)
def ranks_at_different_loaders(kind):
    loaders = [kind(Noisy(), size, num_workers=1, generator=torch.Generator()) for size in (2, 4)]
    seen = take(loaders[0], 1) if rank() == 1 else []
    return seen, take(loaders[1])


@case(shared=False)
def passes_to_a_thread(kind):
    loader = kind(Noisy(), 2, True, num_workers=2, persistent_workers=True)
    seen, batches = take(loader, 2), iter(loader)
    with ThreadPoolExecutor() as pool:
        return seen, take(batches, 3), pool.submit(take, batches, 2).result(), take(batches), take(loader)


@case(shared=True)
def no_idle_workers_after_a_shared_epoch(kind):
    started = multiprocessing.Value("i")

    def count(worker):
        with started.get_lock():
            started.value += 1

    loader = kind(Noisy(), 4, True, num_workers=2, worker_init_fn=count, pin_memory=True)
    seen = []
    for count_of_batches in (None, None, 2, None):
        started.value = 0
        seen += take(loader, count_of_batches)
    assert (started.value == 0) == (rank() > 0 and kind is loading.DataLoader)
    return seen


@case(shared=True)
def persistent_workers_that_are_restarted(kind):
    loader, seen = kind(Noisy(), 4, True, num_workers=1, persistent_workers=True), []
    for epoch in range(4):
        seen += take(loader)
        if epoch == 1:
            loader.dataset.calls, loader._iterator = 100, None
    return seen


@case(shared=False)
def later_epochs_in_a_thread(kind):
    loader, seen = kind(Noisy(), 4, True, num_workers=2), []
    with ThreadPoolExecutor() as pool:
        for threaded in (False, True):
            batches = iter(loader)
            seen += pool.submit(take, batches).result() if threaded else take(batches)
        seen += take(loader)
        batches = iter(loader)  # another place in the program, which may treat it otherwise
        return seen, take(batches, 1), pool.submit(take, batches).result()


class Fragile:
    """Comes out of a worker, but cannot be pickled again."""

    def __init__(self, samples):
        self.values = torch.stack(samples).tolist()

    def __setstate__(self, state):
        vars(self).update(state)
        if self.values[0][0] > 5:
            self.late_addition = lambda: None

    def tolist(self):
        return self.values


@case(shared=False)
def batch_that_cannot_be_sent(kind):
    return take(kind(Noisy(), 2, num_workers=2, collate_fn=Fragile))


@case(shared=False)
def slices_of_a_large_tensor(kind):
    table = torch.rand(100, 6)
    return take(kind(Noisy(), 7, num_workers=1, collate_fn=lambda samples: table[int(samples[0][0])]))


@case(shared=False)
def no_workers(kind):
    return take(kind(Noisy(), 4, True))


@case(shared=False)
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
    if rank() == 0:  # the others have left by now
        take(loading.DataLoader(Noisy(), 7, num_workers=1))
