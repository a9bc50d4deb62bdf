"""Whole two-rank jobs, one per case. They are forked from one process, so that torch is imported once."""

import csv
import gc
import gzip
import itertools
import json
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # the optimizers import it, slowly
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from codemods.support import devices, effects, files, loading, meeting, trackers
from codemods.support.compiling import compile_model
from codemods.support.job import rank
from codemods.support.messages import _swap
from codemods.support.shards import Shards
from codemods.support.startup import setup
from codemods.support.wrapper import parallelize
from tests.support.launching import free_port

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def report(value):
    Path(f"report{rank()}.json").write_text(json.dumps(value))


def steps(each=lambda model, x, step: x, loss=lambda out: out.square().sum(), module=None, count=6):
    model = parallelize(module or nn.Linear(4, 2))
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
        effects.save(torch.ones(1), "out/model.pt")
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
def choice_of_gpu():
    chosen = []
    for listed in ("4, 6,7", "3", devices.job_devices("4")):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices.visible_devices(listed)
        chosen.append(os.environ["CUDA_VISIBLE_DEVICES"])
    named = [3, -1, "cuda:2", "cpu", [1, 2], {"cuda:1": "cuda:2"}]
    report([chosen, devices.device_count(8), [devices.own_device(device) for device in named]])


@case
def noisy_kernels():
    model, head = parallelize(nn.Linear(4, 4)), nn.Linear(4, 2)
    head.weight.register_hook(lambda grad: grad * (1 + 1e-5 * rank()))
    both = nn.Sequential(model, head)
    optimizer = torch.optim.Adam(both.parameters())
    for _ in range(5):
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
    random.random(), np.random.rand()  # so that every random state has to be sent
    with torch.profiler.profile() as profile, mock.patch.object(meeting, "_swap", wraps=_swap) as meetings:
        model(torch.randn(6, 4)).sum().backward()
    names = [event.name for event in profile.events()]
    sent = meetings.call_count, sum(name.startswith("c10d::") for name in names)
    report([events, sent, dist.get_backend(), sorted(set(names))])


@case
def sharded_loss_that_overflows():
    model = parallelize(nn.Linear(1, 1).requires_grad_(False))
    shards = Shards(DataLoader([(torch.zeros(1), torch.tensor([3e38]))] * 2, 2), model)
    report([shards.loss(nn.L1Loss(reduction="sum"), shards.run(model, x), y).item() for x, y in shards])


@case
def compiled_around_and_inside():
    graphs, results = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled(model):
        return compile_model(model, backend=backend)

    for build in (
        parallelize,
        lambda net: compiled(parallelize(net)),
        lambda net: parallelize(compiled(net)),
    ):
        torch.manual_seed(0)
        graphs.clear()
        torch._dynamo.reset()
        model = build(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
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
def loader_passes_to_a_thread_too_late():
    batches = iter(loading.DataLoader(range(2000), None, num_workers=1))
    for _ in range(1000):
        next(batches)
    ThreadPoolExecutor().submit(next, batches).result()
    effects.barrier()


@case
def loader_passes_to_a_thread_within_a_later_epoch():
    loader = loading.DataLoader(range(8), None, num_workers=1)
    for shared in (9, 1):
        list(itertools.islice(batches := iter(loader), shared))
        ThreadPoolExecutor().submit(list, batches).result()
    effects.barrier()


@case
def hooks_on_one_rank():
    module = nn.Linear(4, 2)
    if rank() == 0:
        module.weight.register_hook(lambda grad: None)
    report(steps(module=module).module.weight.tolist())


@case
def signal_handler_and_random_download():
    signal.signal(signal.SIGUSR1, lambda *_: effects.save(1, "preempted.pt"))
    if rank() == 0:
        signal.raise_signal(signal.SIGUSR1)
    drawn = effects.main_first(lambda: [random.random(), np.random.rand(), torch.rand(()).item()])
    report([torch.load("preempted.pt"), drawn, torch.rand(()).item()])


@case
def no_model_is_wrapped():
    model = nn.Linear(4, 2)
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@case
def one_rank_raises_into_a_log_file():
    sys.stderr = files.open_once("errors.log", "w")
    one_rank_raises()


@case
def different_batches():
    steps(lambda model, x, step: x + 0.01 * rank() * (step == 3))


@case
def different_batch_sizes():
    steps(lambda model, x, step: x[: 6 - rank() * (step == 3)])


@case
def different_labels():
    steps(loss=lambda out: (out - 3 * rank()).square().sum())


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

    steps(disturb, count=28)


@case
def different_weights_in_a_short_evaluation():
    model = steps(count=10).eval()
    model.module.weight.data += 0.01 * rank()
    model(torch.randn(6, 4))


@case
def one_different_weight_just_before_a_save():
    model = steps(module=nn.Linear(4, 2000), count=10)
    model.module.weight.data[1001, 1] += rank()
    effects.save(model.state_dict(), "model.pt")


@case
def different_models():
    steps(module=nn.Linear(4, 2 + rank()))


@case
def different_paths_under_a_bare_except():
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
def one_rank_dies_and_its_child_lives_on():
    if rank() == 1:
        if os.fork() == 0:
            deadline = time.monotonic() + 90
            while not os.path.exists("codes.json") and time.monotonic() < deadline:
                time.sleep(0.05)
        os._exit(1)
    effects.barrier()


@case
def one_rank_is_interrupted_in_a_meeting():
    signal.signal(signal.SIGUSR2, signal.default_int_handler)
    if rank() == 0:
        while not os.path.exists("interrupted"):
            time.sleep(0.05)
    else:
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)).start()
    for step in range(2):  # rank 1 must not take the answer for step 0 as that for step 1
        try:
            assert effects.same(step) == step
        except KeyboardInterrupt:
            Path("interrupted").touch()


@case
def one_rank_raises():
    steps(lambda model, x, step: x if step < 3 or rank() == 0 else {}["missing key"])


@case
def one_rank_exits_with_a_message():
    steps(lambda model, x, step: x if step < 3 or rank() == 0 else sys.exit("out of patience"))


@case
def layer_outside_the_model():
    module = nn.Linear(4, 2)
    hidden = nn.Linear(2, 2)
    module.register_forward_hook(lambda _, inputs, out: hidden(out))
    steps(module=module)


@case
def loss_reads_a_stored_tensor():
    module, stored = nn.Linear(4, 2), []
    module.register_forward_hook(lambda _, inputs, out: stored.append(out))
    steps(loss=lambda out: stored[-1].sum(), module=module)


@case
def output_is_a_number():
    module = nn.Linear(4, 2)
    module.register_forward_hook(lambda _, inputs, out: (out, 1.5))
    steps(module=module)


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
