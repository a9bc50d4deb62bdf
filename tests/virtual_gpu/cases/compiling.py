"""Dynamo traces programs on virtual GPUs. What it cannot trace fails, unless the emulation is the cause."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from migrate_ddp.injected.virtual_gpu import is_older

TRACES = not is_older(torch.__version__, "2.13")


def add_ones(tensor):
    return tensor + torch.ones(2, device=tensor.device)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return add_ones(tensor * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.full((2,), 2.0, device=grad.device)


class Model(nn.Sequential):
    def forward(self, batch):
        self.was_traced = torch.compiler.is_compiling()
        with torch.autocast("cuda"):
            hidden = super().forward(batch)
            assert hidden.is_cuda and not hidden.is_cpu and hidden.dtype == torch.float16
        return Doubled.apply(add_ones(hidden.cpu()).to(device=batch.device, dtype=batch.dtype))


def test_traced_model_equals_the_eager_one_on_each_gpu():
    model = Model(nn.Linear(2, 2), nn.Dropout())
    compiled = torch.compile(model, fullgraph=True)
    for device in (1, 0):
        results = []
        for call in (model.to(device), compiled):
            torch.manual_seed(0)
            output = call(torch.randn(4, 2, device=device))
            grad = torch.autograd.grad(output.sum(), model[0].weight)[0]
            results.append((output.tolist(), output.device, grad.tolist(), grad.device))
        assert results[0] == results[1]
        assert model.was_traced == TRACES


def test_graph_is_not_reused_for_another_device():
    compiled = torch.compile(add_ones, fullgraph=True)
    for device in ("cuda:0", "cuda:1", "cpu"):
        assert str(compiled(torch.ones(2, device=device)).device) == device


def test_graph_break_fails_only_with_fullgraph():
    def branch(tensor):
        return add_ones(tensor) if tensor.sum() > 0 else tensor

    if TRACES:
        with pytest.raises(torch._dynamo.exc.Unsupported, match="Data-dependent"):
            torch.compile(branch, fullgraph=True)(torch.ones(2, device=1))
    assert torch.compile(branch)(torch.ones(2, device=1)).tolist() == [2, 2]


def on_a_stream(tensor):
    with torch.cuda.stream(torch.cuda.Stream(1)):
        return tensor + 1


UNTRACEABLE_HERE = {
    "stream": on_a_stream,
    "legacy type": lambda tensor: tensor + isinstance(tensor, torch.cuda.FloatTensor),
    "legacy constructor": lambda tensor: tensor + torch.Tensor([1]).to(1),
    "bare index": lambda tensor: tensor + torch.ones(2, device=torch.device(1)),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", UNTRACEABLE_HERE)
def test_emulation_is_never_why_compiling_fails(name, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(UNTRACEABLE_HERE[name], fullgraph=fullgraph)
    assert [compiled(torch.ones(2, device=1)).tolist() for _ in range(2)] == [[2, 2]] * 2


class Passive(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_emulation_survives_a_graph_break_inside_the_programs_own_mode():
    def broken(tensor):
        with Passive():
            tensor = add_ones(tensor)
            torch._dynamo.graph_break()
            return add_ones(tensor)

    assert add_ones(torch.compile(broken)(torch.ones(2, device=1))).tolist() == [4, 4]
