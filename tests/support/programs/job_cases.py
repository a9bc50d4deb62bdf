"""Whole two-rank jobs, one per case. They are forked from one process, so that torch is imported once."""

import contextlib
import csv
import gc
import gzip
import json
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the optimizers import it, slowly
from torch import nn
from torch.utils.data import DataLoader

from codemods.support import effects, files, loading, trackers
from codemods.support.checkpoints import save
from codemods.support.compiling import compile_model
from codemods.support.distributed import parallelize
from codemods.support.fallback import DataParallel
from codemods.support.job import _Job, rank, unsynchronized
from codemods.support.shards import shards
from codemods.support.signals import on_signal
from codemods.support.startup import setup
from tests.support.launching import free_port

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def report(value):
    Path(f"report{rank()}.json").write_text(json.dumps(value))


def steps(
    each=lambda model, x, step: x, loss=lambda out: out.square().sum(), module=None, count=6, wrap=parallelize
):
    model = wrap(module or nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(count):
        optimizer.zero_grad()
        loss(model(each(model, torch.randn(6, 4), step))).backward()
        optimizer.step()
    return model


@case
def unseeded():
    class Noise(nn.Module):
        def forward(self, x):
            return torch.tensor([[random.random(), np.random.rand(), torch.rand(()).item()]])

    inside = parallelize(Noise())(torch.zeros(2)).tolist()
    own = np.random.default_rng(effects.fresh_seed()).random()
    report({"inside": inside, "outside": [random.random(), np.random.rand(), torch.rand(()).item(), own]})


@case
def slow_rank_and_slow_write():
    time.sleep(0.3 * rank())
    if not os.path.isdir("out"):
        effects.once(os.mkdir, "out")
    try:
        effects.once(os.mkdir, "out")
    except FileExistsError:
        save(torch.ones(1), "out/model.pt")
    with files.open_once("out/log.csv", "a", newline="") as log:
        time.sleep(0.3 * (1 - rank()))
        csv.writer(log).writerow([1, 2])
    with files.open_once("out/log.csv", "r+") as log:
        first = log.read()
    with files.open_with(gzip.open, "out/log.gz", "at") as log:
        log.write("zipped")
    with gzip.open("out/log.gz", "rt") as log:
        zipped = log.read()
    answer, stamp = effects.once(input), effects.same(time.time_ns())
    report([torch.load("out/model.pt").item(), first, zipped, answer, stamp])


@case
def console_and_reporters():
    class Writer:
        def __init__(self, log_dir):
            self.log_dir = log_dir
            os.mkdir(log_dir)

        def add_graph(self, model, x):
            torch.jit.trace(model, x, check_trace=False)

    print("to stdout")
    print("to stderr", file=sys.stderr)
    logging.basicConfig(filename=files.scratch_path("run.log"))
    logging.error("logged")
    writer = trackers.main_only(Writer, "board")
    model = parallelize(nn.Linear(4, 2).requires_grad_(False))
    writer.add_graph(model, torch.ones(2, 4))
    effects.once(model, torch.ones(2, 4))
    child = "from codemods.support import job, startup; startup.setup(); print(job.world_size())"
    report([writer.log_dir, effects.once(subprocess.check_output, [sys.executable, "-c", child], text=True)])


@case
def download_and_cache():
    def download():
        if not os.path.exists("data"):
            time.sleep(0.3)
            with open("data", "a") as file:
                file.write("fetched")
        return Path("data").read_text()

    class Cached:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            time.sleep(0.05 * rank())
            if not os.path.isdir("cache"):
                files.on_any_rank(os.mkdir, "cache")
            if not os.path.exists(f"cache/{index}.npy"):
                files.write_atomically(f"cache/{index}", lambda path: np.save(path, [index]))
                with files.open_atomically(f"cache/{index}.txt", "w") as file:
                    file.write("seen")
            effects.once(print, "loading")
            return np.load(f"cache/{index}.npy")

    batches = [[batch.tolist() for batch in DataLoader(Cached(), 4, num_workers=n)] for n in (0, 1)]
    report([effects.main_first(download), batches, sorted(os.listdir("cache"))])


@case
def noisy_kernels():
    model, head = parallelize(nn.Linear(4, 4)), nn.Linear(4, 2)
    head.weight.register_hook(lambda grad: grad * (1 + 0.25 * rank()))
    both = nn.Sequential(model, head)
    optimizer = torch.optim.Adam(both.parameters())
    for _ in range(40):
        optimizer.zero_grad()
        both(torch.randn(6, 4)).square().sum().backward()
        nn.utils.clip_grad_norm_(both.parameters(), 0.1)
        optimizer.step()
    report([p.tolist() for p in both.parameters()])


@case
def traffic():
    module, events = nn.Sequential(*(nn.Linear(4, 4) for _ in range(24))), []
    module[1] = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Dropout())
    module[2].register_buffer("small", torch.ones(3, dtype=torch.bool))
    module[2].frozen = nn.Parameter(torch.zeros(2**18), requires_grad=False)
    model = steps(module=module)
    accumulator = torch.autograd.graph.get_gradient_edge(module[-1].weight).node
    accumulator.register_hook(lambda *_: events.append("last layer's gradient"))
    module[0].register_full_backward_hook(lambda *_: events.append("first layer's backward"))
    with torch.profiler.profile() as profile:
        model(torch.randn(6, 4)).sum().backward()
    names = [event.name for event in profile.events()]
    report([events, sum(name.startswith("c10d::") for name in names), sorted(set(names))])


@case
def compiled_around_and_inside():
    graphs, results = [], []

    class Layers(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sin()

    def backend(graph, inputs):
        if "sin()" in graph.code:
            graphs.append(graph)
        return graph

    def compiled(model):
        return compile_model(model, backend=backend)

    for build in (
        parallelize,
        lambda net: compiled(parallelize(net)),
        lambda net: parallelize(compiled(net)),
        lambda net: torch.compile(parallelize(net), backend=backend),
    ):
        torch.manual_seed(0)
        graphs.clear()
        torch._dynamo.reset()
        model = build(Layers(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().sum().backward()
            optimizer.step()
        results.append([len(graphs), [tensor.tolist() for tensor in model.state_dict().values()]])
    report(results)


@case
def long_messages():
    report(len(effects.same(bytes(5_000_000 * (1 - rank())))))


@case
def large_buffer():
    module = nn.Linear(4, 2)
    module.register_buffer("seen", torch.zeros(2**18))
    module.register_forward_pre_hook(lambda m, inputs: inputs[0] + 0 * m.seen.add_(1 + rank())[0])
    report(steps(module=module).module.seen.unique().tolist())


@case
def loader_passes_to_a_thread():
    batches = iter(loading.DataLoader(range(8), None, num_workers=1))
    ThreadPoolExecutor().submit(next, batches).result()


@case
def hooks_on_one_rank():
    module = nn.Linear(4, 2)
    if rank() == 0:
        module.weight.register_hook(lambda grad: None)
    report(steps(module=module).module.weight.tolist())


@case
def signal_handler_and_random_download():
    on_signal(signal.SIGUSR1, lambda *_: save(1, "preempted.pt"))
    if rank() == 1:
        signal.raise_signal(signal.SIGUSR1)
    drawn = effects.main_first(lambda: [random.random(), np.random.rand(), torch.rand(()).item()])
    report([torch.load("preempted.pt"), drawn, torch.rand(()).item()])


@case
def warnings_and_a_stream_that_writes_at_its_own_pace():
    @unsynchronized()
    def write(text):
        with files.open_once("tee.log", "a") as file:
            file.write(text)

    for _ in range(1 + rank()):
        write("line\n")
    warnings.warn("on every rank", stacklevel=1)
    if rank() == 1:
        warnings.warn("on one rank", stacklevel=1)
    effects.barrier()
    report(Path("tee.log").read_text())


@case
def caught_error_frees_its_activations():
    def fail(layer, inputs, out):
        held.append(weakref.ref(out))
        if rank() == 1:
            raise MemoryError

    held, module = [], nn.Linear(4, 2)
    module.register_forward_hook(fail)
    gc.disable()
    with contextlib.suppress(MemoryError):
        parallelize(module)(torch.ones(6, 4))
    report(held[0]() is None)


@case
def one_rank_raises_into_a_log_file():
    sys.stderr = files.open_once("errors.log", "w")
    one_rank_raises()


@case
def different_batches():
    steps(lambda model, x, step: x.roll(rank() * (step == 3), 0))


@case
def different_batch_sizes():
    steps(lambda model, x, step: x[: 6 - rank() * (step == 3)])


@case
def keys_in_another_order():
    list(shards(DataLoader([{"a": 0, "b": 1}, {"b": 2, "a": 3}], 2)))


@case
def different_weights():
    def disturb(model, x, step):
        model.module.weight.data += 0.01 * rank() * (step == 3)
        return x

    steps(disturb)


@case
def different_weights_late_in_training():
    def disturb(model, x, step):
        model.module.weight.data += 0.01 * rank() * (step == 20)
        return x

    steps(disturb, count=33)


@case
def different_models():
    steps(module=nn.Linear(4, 2 + rank()))


@case
def different_paths_under_a_bare_except():
    _Job.debug = True
    model = steps()
    for step in range(100):
        try:
            loss = model(torch.randn(6, 4)).sum()
            if step != 1 or rank() == 0:
                loss.backward()
        except:  # noqa: E722
            continue


@case
def one_rank_finishes_early():
    model = steps()
    if rank() == 0:
        model(torch.randn(6, 4))


@case
def one_rank_raises():
    steps(lambda model, x, step: x if step < 3 or rank() == 0 else {}["missing key"])


@case
def layer_outside_the_model():
    module = nn.Linear(4, 2)
    hidden = nn.Linear(2, 2)
    module.register_forward_hook(lambda _, inputs, out: hidden(out))
    hidden(torch.ones(2)).sum().backward()
    torch.optim.SGD(hidden.parameters(), 0.1).step()
    steps(module=module, wrap=DataParallel)


@case
def loss_reads_a_stored_tensor():
    module, stored = nn.Linear(4, 2), []
    module.register_forward_hook(lambda _, inputs, out: stored.append(out))
    steps(loss=lambda out: stored[-1].sum(), module=module, wrap=DataParallel)


@case
def forward_writes_a_parameter():
    module = nn.Linear(4, 2)
    module.register_forward_pre_hook(lambda m, inputs: m.weight.data.add_(inputs[0].mean()) is None or None)
    steps(module=module)


class Cache:
    pass


@case
def output_holds_a_cache():
    module = nn.Linear(4, 2)
    module.register_forward_hook(lambda _, inputs, out: {"logits": out, "past_key_values": Cache()})
    outputs = [wrap(module)(torch.ones(6, 4)) for wrap in (parallelize, DataParallel)]
    report([[len(it["logits"]), repr(it["past_key_values"])] for it in outputs])


@case
def output_is_a_number():
    module = nn.Linear(4, 2)
    module.register_forward_hook(lambda _, inputs, out: (out, 1.5))
    steps(module=module)


@case
def input_is_an_object():
    module = nn.Identity()
    module.register_forward_hook(lambda _, inputs, batch: batch.rows)
    parallelize(module)(types.SimpleNamespace(rows=torch.ones(4, 2)))


def fork_rank(name, index, port):
    """Returns the child's process id in the parent, and 0 in the child, now set up as a rank."""
    if child := os.fork():
        return child
    signal.alarm(60)
    os.chdir(name)
    Path(f"stdin{index}").write_text(f"typed on rank {index}\n")
    for descriptor, stream in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(os.open(f"{stream}{index}", os.O_RDWR | os.O_CREAT), descriptor)
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID=name)
    np.random.seed()
    torch.seed()
    return 0


def main():
    gc.freeze()  # or each child spends a second on collecting torch as it exits
    for name, function in CASES.items():
        os.mkdir(name)
        port, children = free_port(), []
        for index in range(2):
            children.append(fork_rank(name, index, port))
            if children[-1] == 0:
                socket.setdefaulttimeout(30)  # as a package that downloads might
                setup()
                function()
                return
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        Path(name, "codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    main()
