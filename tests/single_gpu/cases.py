"""Each rank trains a model twice, plain and distributed, and writes down how the two compare."""

import copy
import io
import json
import random
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from codemods.support.calls import _calls
from codemods.support.exchange import _exchange
from codemods.support.job import _Job, rank
from codemods.support.parts import distribute
from codemods.support.startup import setup

CASES = {}
ON_GPUS = ["batch_norm", "weighted_loss", "neighbours", "ranks_draw_apart"]


def block(*more):
    return nn.Sequential(nn.Linear(4, 4), *more, nn.Tanh())


class Net(nn.Module):
    def __init__(self, forward, body):
        super().__init__()
        self.body, self.head = block(*body), nn.Linear(4, 4)
        self.register_buffer("average", torch.zeros(4))
        self.edges = torch.tensor([0, 6], device=_Job.device)
        self.outside = torch.ones(4, device=_Job.device, requires_grad=True)
        self.run, self.seen, self.epoch = forward, [], 0

    def forward(self, x, y):
        return self.run(self, x, y)


def case(split, body=list, prepare=None):
    """`split` names the modules that must run on chunks."""
    return lambda forward: CASES.setdefault(forward.__name__, (forward, split, body, prepare)) and forward


@case("Net")
def plain(net, x, y):
    return {"logits": net.head(net.body(x)), "nothing": None}


@case("Net", lambda: [nn.BatchNorm1d(4), nn.Unflatten(1, (2, 2, 1)), nn.BatchNorm2d(2, momentum=None)])
def batch_norm(net, x, y):
    return net.head(net.body(x).flatten(1))


@case("Net")
def unused_layer(net, x, y):
    return net.body(x)


@case("Net")
def unused_output(net, x, y):
    return net.body(x), net.head(x)


@case("Net.body")
def weighted_loss(net, x, y):
    logits = net.head(net.body(x))
    return F.cross_entropy(logits, y, weight=torch.arange(1.0, 5).to(x), ignore_index=0), logits


@case("Net.body")
def tied_weights(net, x, y):
    return F.linear(net.body(net.body(x)), net.body[0].weight).sum()


@case("Net.body")
def contrastive(net, x, y):
    features = net.body(x)
    return features @ features.T


@case("Net.body")
def mixing_behind_zeros(net, x, y):
    return net.body(x) + 0 * net.head(x).softmax(0)


@case("Net.body")
def rare_decision(net, x, y):
    return net.body(x / 255 if x.max() > 100 else x)


@case("Net.body")
def batch_size(net, x, y):
    return net.body(x) / len(x)


@case("Net.body")
def position(net, x, y):
    return net.body(x) + torch.arange(len(x), device=x.device)[:, None]


@case("Net.body")
def coin(net, x, y):
    return net.body(x) * (2 if random.random() < 1e-9 else 1)


@case("Net.body")
def one_draw_for_all(net, x, y):
    return net.body(x) * (torch.rand(1, device=x.device) < 2)


@case("Net Net.body")
def mixing_from_an_epoch(net, x, y):
    return net.body(x) + (x.flip(0) if net.epoch >= 1 else 0)


@case("Net.body")
def assigned(net, x, y):
    net.features = net.body(x)
    return net.head(net.features)


@case("Net.body")
def appended(net, x, y):
    net.seen.append(x)
    return net.body(x) * len(net.seen)


@case("Net.body")
def moving_average(net, x, y):
    net.average.data.add_(1)
    return net.body(x) + net.average


@case("Net.body")
def written_parameter(net, x, y):
    net.head.weight.data.mul_(0.9)
    return net.head(net.body(x))


@case("Net.body")
def edited_input(net, x, y):
    return net.body(x.mul_(2))


@case("Net.body")
def neighbours(net, x, y):
    return net.body(x) + x[net.edges.clamp(max=len(y) - 1) if len(y) == 1 else net.edges].sum(0)


@case("Net.body")
def through_python(net, x, y):
    return net.body(torch.tensor(x.tolist()).to(x))


@case("Net.body")
def foreign_gradient(net, x, y):
    return net.body(x) * net.outside


def hook(net):
    net.body.register_forward_hook(lambda layer, inputs, output: output - output.mean(0))


@case("Net.body", prepare=hook)
def hooked(net, x, y):
    return net.head(net.body(x))


@case("Net.body", prepare=lambda net: nn.utils.spectral_norm(net.head))
def spectral_norm(net, x, y):
    return net.head(net.body(x))


@case("Net")
def checkpointed(net, x, y):
    return net.head(checkpoint(net.body, x, use_reentrant=False))


def train(net, with_closure=False):
    """The last batch leaves a rank without a sample."""
    torch.manual_seed(0)
    optimizer, results = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=0.1), []
    for epoch, size in enumerate([7, 7, 1 + any(isinstance(it, nn.BatchNorm1d) for it in net.body)]):
        net.epoch = epoch if net.run is mixing_from_an_epoch else 0
        x, y = torch.randn(size, 4).to(_Job.device), (torch.arange(1, size + 1) % 4).to(_Job.device)

        def step(x=x, y=y):
            optimizer.zero_grad()
            outputs = net(x, y)
            output = outputs["logits"] if isinstance(outputs, dict) else outputs
            (loss := (output[0] if isinstance(output, tuple) else output).square().mean()).backward()
            return loss

        results += [optimizer.step(step) if with_closure else (step(), optimizer.step())[0], x]
    return results, net.state_dict(), getattr(net, "features", None), net.seen, net.outside.grad


def split_parts(net):
    parts = (vars(it).get("forward") for it in net.modules())
    return " ".join(it.name for it in parts if it and it.wrapper and it.wrapper.module in _calls)


def build(forward, body=list, prepare=None):
    torch.manual_seed(1)
    net = Net(forward, body()).to(_Job.device)
    if prepare:
        prepare(net)
    return net


def compare(forward, split, body, prepare, **options):
    expected = train(build(forward, body, prepare), **options)
    distribute(net := build(forward, body, prepare))
    torch.testing.assert_close(train(net, **options), expected, rtol=1e-8, atol=1e-10)
    assert split_parts(net) == split, split_parts(net)


def closure():
    compare(*CASES["unused_layer"], with_closure=True)


def noisy(net, x, y):
    return net.body(x) + torch.randn_like(x)


def ranks_draw_apart():
    for forward, body in ((noisy, list), (plain, lambda: [nn.Dropout()])):
        distribute(net := build(forward, body))
        for _ in range(3):
            torch.manual_seed(0)
            output = net(torch.ones(48, 4, device=_Job.device), None)
            chunks = (output["logits"] if forward is plain else output).chunk(
                torch.distributed.get_world_size()
            )
            assert not chunks[0].equal(chunks[1]) and split_parts(net) == "Net"


def stays_itself():
    def saved():
        torch.save(net, file := io.BytesIO())
        return file.getvalue()

    net = build(plain)
    train(net)
    before = saved(), repr(net), list(net.state_dict())
    distribute(net)
    distribute(net)
    net(torch.ones(6, 4, device=_Job.device), None)
    assert (saved(), repr(net), list(net.state_dict())) == before and type(net) is Net
    distribute(scripted := block().to(_Job.device))
    torch.testing.assert_close(torch.jit.script(scripted)(x := torch.ones(6, 4).to(_Job.device)), scripted(x))
    twin = copy.deepcopy(net)
    twin.head.bias.data.add_(1)
    first, second = (it(torch.ones(6, 4, device=_Job.device), None)["logits"] for it in (net, twin))
    torch.testing.assert_close(first + 1, second)


def named_whole():
    distribute(net := build(plain), whole=["Net"])
    train(net)
    assert split_parts(net) == "Net.body"


def says_when_nothing_is_gained():
    distribute(net := build(assigned), whole=["Net.body"])
    distribute(other := nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)).to(_Job.device))
    other(torch.ones(6, 4, device=_Job.device)).sum().backward()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.optim.SGD(other.parameters(), 0.1).step()
    assert "Sequential cannot be split: it mixes samples" in str(said[0].message) and not split_parts(net)


LATE = []


def mixes_late(net, x, y):
    return net.body(x) + (x.flip(0) if LATE else 0)


def assigns_late(net, x, y):
    if LATE:
        net.features = x
    return net.body(x)


def run_until_stopped(forward):
    distribute(net := build(forward))
    for step in range(20):
        net(torch.randn(6, 4, device=_Job.device), None)
        LATE.extend([True] * (step == 4))


if __name__ == "__main__":
    setup()
    torch.set_default_dtype(torch.float64)
    if sys.argv[1:] not in ([], ["--some"]):
        run_until_stopped(globals()[sys.argv[1]])
    checks = {it.__name__: it for it in (says_when_nothing_is_gained, closure, stays_itself, named_whole)}
    checks |= {name: lambda it=it: compare(*it) for name, it in CASES.items()}
    errors = {}
    for name, check in {**checks, "ranks_draw_apart": ranks_draw_apart}.items():
        if sys.argv[1:] and name not in ON_GPUS:
            continue
        try:
            errors[name] = check() or ""
        except Exception:
            errors[name] = traceback.format_exc()
        _exchange(f"the end of {name}")
        Path(f"errors{rank()}.json").write_text(json.dumps(errors))
