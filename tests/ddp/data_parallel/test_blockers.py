"""Replicas that share a list or a generator keep DataParallel, since each rank would have its own."""

import pytest

from tests.helpers import findings

SCRIPT = """\
import functools
import torch
from torch import nn

SEEN, TABLE = [], {{}}


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.gates, self.cache = [], {{}}
        self.register_buffer("totals", torch.zeros(2))

    def forward(self, x, ids):
        out = super().forward(x)
        {forward}
        return out


net = Net()
model = nn.DataParallel(net)
{rest}
"""


def verdicts(forward="pass", rest=""):
    source = SCRIPT.format(forward=forward, rest=rest).encode()
    return {(f.fix, "keeps DataParallel" in f.message) for f in findings({"train.py": source}, "ddp")}


def hook(body, use, parameters="layer, given, out", registered="keep"):
    return f"def keep({parameters}):\n    {body}\nnet.register_forward_hook({registered})\nprint({use})"


TAP = "class Tap:\n    def {}(self, layer, given, out):\n        {}\ntap = Tap()\n"
METER = "class Meter:\n    def __init__(self): self.sum = 0\n    def add(self, value): self.sum += value\n"
BLOCKED = {
    "a generator": (
        "out = out + torch.randn(out.shape, generator=G)",
        "G = torch.Generator().manual_seed(0)",
    ),
    "NumPy's generator": ("out = out * RNG.random()", "import numpy\nRNG = numpy.random.default_rng(0)"),
    "a meter": ("meter.add(out.sum().item())", METER + "meter = Meter()\nprint(meter.sum)"),
    "a global count": ("global COUNT; COUNT += len(x)", "COUNT = 0\nprint(COUNT)"),
    "a list on the model": ("self.gates.append(out.detach().cpu())", "print(model.module.gates)"),
    "a global list": ("SEEN.append(out.mean().item())", "print(sum(SEEN))"),
    "by device": ("TABLE[x.device] = out", "print(TABLE)"),
    "by sample": ("for i, row in zip(ids.tolist(), out): self.cache[i] = row.cpu()", ""),
    "appended to a file": ("open('scores.txt', 'a').write(str(out))", ""),
    "hook by device": ("pass", hook("TABLE[out.device] = out.detach()", "TABLE")),
    "hook whose value is taken out": ("pass", hook("TABLE['y'] = out", "TABLE.pop('y')")),
    "hook that counts": ("pass", hook("TABLE['n'] += int((out > 0).sum())", "TABLE")),
    "hook with a global": ("pass", "last = None\n" + hook("global last; last = out", "last")),
    "hook on its layer's list": ("pass", hook("layer.gates.append(out)", "net.gates")),
    "partial": (
        "pass",
        hook("store['a'] = out", "TABLE", "store, layer, given, out", "functools.partial(keep, TABLE)"),
    ),
    "callable": (
        "pass",
        TAP.format("__call__", "self.rows.append(out)") + "net.register_forward_hook(tap)\nprint(tap.rows)",
    ),
    "method": (
        "pass",
        TAP.format("keep", "self.last = out") + "net.register_forward_hook(tap.keep)\nprint(tap.last)",
    ),
    "backward hook": ("pass", "net.register_full_backward_hook(lambda m, i, o: SEEN.append(o))\nuse(SEEN)"),
}
CONVERTED = {
    "numbers drawn once": (
        "out = out * MIX.sum()",
        "import numpy\nMIX = numpy.random.RandomState(0).rand(2)",
    ),
    "a generator of its own": ("g = torch.Generator(); out = torch.randn(2, generator=g)", ""),
    "a generator that is seeded": ("G.manual_seed(0); torch.randn(2, generator=G)", "G = torch.Generator()"),
    "a meter of its own": ("Meter().add(out.sum())", METER + "print(Meter().sum)"),
    "a flag": ("global WARNED; WARNED = True", "WARNED = False\nprint(WARNED)"),
    "a cache by size": ("self.cache[x.size(1)] = torch.ones(x.size(1), device=x.device)", "print(net.cache)"),
    "a local list": ("parts = []; parts.append(out)", ""),
    "a list that is made anew": ("self.gates = []; self.gates.append(out)", ""),
    "a buffer": ("self.totals[ids] = 1", "print(net.totals)"),
    "a stack": ("SEEN.append(out); out = SEEN.pop() + len(SEEN)", ""),
    "hook that notes a shape": ("pass", hook("TABLE['shape'] = out.shape[1:]", "TABLE")),
    "hook that changes its output": ("pass", hook("out[:, 0] = 0; out.mul_(2)", "1")),
    "hook with a local list": ("pass", hook("parts = []; parts.append(out); return parts[0]", "1")),
    "hook that forward reads": ("out = out + TABLE['a']", hook("TABLE['a'] = out", "1")),
    "hook on the wrapper": ("pass", "model.register_forward_hook(lambda m, i, o: SEEN.append(o))\nuse(SEEN)"),
}


@pytest.mark.parametrize("case", BLOCKED.values(), ids=BLOCKED)
def test_keeps_data_parallel(case):
    assert verdicts(*case) == {(None, True)}


@pytest.mark.parametrize("case", CONVERTED.values(), ids=CONVERTED)
def test_look_alikes_are_converted(case):
    assert verdicts(*case) == {("safe", False)}


COUNTED = """
import multiprocessing
class Counted:
    def __init__(self): self.seen = {made}
    def __getitem__(self, index): {written}
data = Counted()
{read}
"""
ROUNDING = """
class Round(torch.autograd.Function):
    def forward(ctx, x): return {forward}
    def backward(ctx, gradient): return {backward}
"""
SHARED = "torch.ones(2).share_memory_()"


@pytest.mark.parametrize(
    ("made", "written", "read", "is_refused"),
    [
        (SHARED, "self.seen[index] += 1", "fit(1 / data.seen)", True),
        (SHARED, "self.seen[index].add_(1)", "fit(data.seen.sum())", True),
        ("multiprocessing.Value('i')", "self.seen.value += 1", "fit(data.seen.value)", True),
        ("multiprocessing.Manager().dict()", "self.seen[index] = 1", "fit(len(data.seen))", True),
        ("multiprocessing.Manager().dict()", "self.seen[index] = 1", "", False),
        (SHARED, "return self.seen[0]", "data.seen[0] = 3", False),
        ("torch.ones(2)", "self.seen[index] += 1", "fit(data.seen)", False),
    ],
)
def test_what_workers_pass_through_shared_memory(made, written, read, is_refused):
    rest = COUNTED.format(made=made, written=written, read=read)
    assert verdicts(rest=rest) == {(None, True) if is_refused else ("safe", False)}


@pytest.mark.parametrize(
    ("use", "outside", "forward", "backward", "is_refused"),
    [
        ("out = Round.apply(out)", "", "x", "gradient + torch.rand_like(gradient)", True),
        ("out = rounded(out)", "rounded = Round.apply", "x", "gradient.clone().bernoulli_()", True),
        ("out = Round.apply(out)", "", "x + torch.rand_like(x)", "gradient", False),
        ("pass", "Round.apply(model(x))", "x", "gradient + torch.rand_like(gradient)", False),
    ],
)
def test_draws_in_a_custom_backward(use, outside, forward, backward, is_refused):
    rest = ROUNDING.format(forward=forward, backward=backward) + outside
    assert verdicts(use, rest) == {(None, True) if is_refused else ("safe", False)}


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("with lmdb.open(path).begin(write=True) as store: store.put(key, value)", True),
        ("with lmdb.open(path).begin(write=False) as store: store.get(key)", False),
        ("zarr.open(path, mode='a')", True),
        ("zarr.open(path, 'r')", False),
    ],
)
def test_a_database_that_every_rank_would_write(line, is_refused):
    assert verdicts(rest=f"import lmdb, zarr\n{line}") == {(None, True) if is_refused else ("safe", False)}


@pytest.mark.parametrize(
    ("forward", "update", "is_refused"),
    [
        ("out = out * scale", "scale.data -= scale.grad", True),
        ("out = out * scale", "torch.optim.SGD([scale], 0.1).step()", False),
        ("out = out * scale", "if scale.grad is not None: scale.grad.zero_()", False),
        ("pass", "scale.data -= scale.grad", False),
    ],
)
def test_a_gradient_that_nothing_would_reduce(forward, update, is_refused):
    rest = f"scale = torch.ones(2, requires_grad=True)\n{update}"
    assert verdicts(forward, rest) == {(None, True) if is_refused else ("safe", False)}
