"""Code that fails on real GPUs must fail on virtual ones."""

import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

MIXED = "Expected all tensors to be on the same device"


def ones(device, *shape, **options):
    return torch.ones(shape or (2, 2), device=device, **options)


def scalar(device="cpu"):
    return torch.tensor(1.0, device=device)


def in_inference_mode():
    with torch.inference_mode():
        F.linear(ones(0), ones(1))


def after_saving():
    file = io.BytesIO()
    torch.save(ones(1), file)
    file.seek(0)
    return torch.load(file, weights_only=True) + ones(0)


def in_backward_hook():
    leaf = ones(0, requires_grad=True)
    leaf.register_hook(lambda grad: grad * torch.ones(2, 2))
    leaf.sum().backward()


def with_optimizer_state_left_behind():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(model.parameters())
    model.cuda()(ones(0)).sum().backward()
    optimizer.step()


MIXING = {
    "two gpus": lambda: ones(0) + ones(1),
    "gpu and cpu": lambda: ones(0) @ ones("cpu"),
    "view": lambda: ones(1)[0].t().data * ones(0),
    "in place": lambda: ones("cpu").add_(ones(0)),
    "out": lambda: torch.add(ones(0), 1, out=ones(1)),
    "gpu scalar with cpu tensor": lambda: scalar(0) * ones("cpu"),
    "scalar of another gpu": lambda: scalar(1) * ones(0),
    "written cpu scalar": lambda: scalar().add_(scalar(0)),
    "cpu scalar in stack": lambda: torch.stack([scalar(0), scalar()]),
    "cpu scalar as index": lambda: ones(0).index_select(0, torch.tensor(0)),
    "cpu scalar as target": lambda: F.cross_entropy(ones(0, 3), torch.tensor(0)),
    "cpu scalar in embedding": lambda: F.embedding(torch.tensor(0), ones(0)),
    "convolution": lambda: nn.Conv2d(1, 1, 1).cuda(0)(ones(1, 1, 1, 2, 2)),
    "lstm state": lambda: nn.LSTM(2, 2).cuda()(ones(0, 1, 1, 2), (torch.zeros(1, 1, 2),) * 2),
    "factory": lambda: torch.zeros(2, 2) + ones(0),
    "legacy factory": lambda: torch.Tensor(2, 2) + ones(0),
    "legacy type": lambda: torch.FloatTensor(2, 2) + ones(0),
    "legacy cuda type": lambda: torch.cuda.FloatTensor(2, 2) + ones(1),
    "numpy data": lambda: torch.from_numpy(ones("cpu").numpy()) + ones(0),
    "like on cpu": lambda: torch.zeros_like(ones(0), device="cpu") + ones(0),
    "foreach": lambda: torch._foreach_add([ones(0), ones(1)], [ones(0), ones(0)]),
    "sparse": lambda: ones(0).to_sparse() @ ones(1),
    "csr": lambda: ones(0).to_sparse_csr() @ ones(1),
    "vmap": lambda: torch.vmap(lambda row: row + ones(1, 2))(ones(0)),
    "inference mode": in_inference_mode,
    "after saving": after_saving,
    "backward hook": in_backward_hook,
    "optimizer state": with_optimizer_state_left_behind,
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_devices(name):
    with pytest.raises(RuntimeError, match=MIXED):
        MIXING[name]()


class GradientOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.ones(grad.shape)


def autocast_binary_cross_entropy():
    with torch.autocast("cuda"):
        F.binary_cross_entropy(ones(0), ones(0))


OTHER_FAULTS = {
    "invalid device ordinal": lambda: ones("cpu").cuda(2),
    "to numpy": lambda: ones(0).numpy(),
    "Use Tensor.cpu": lambda: ones(1).__array__(),
    "indices should be either on cpu": lambda: ones("cpu")[ones(0).bool()],
    "1D CPU int64": lambda: nn.utils.rnn.pack_padded_sequence(ones(0), ones(0, 2).long()),
    "assign a gradient": lambda: setattr(ones(0, requires_grad=True), "grad", ones(1)),
    "invalid gradient at index 0": lambda: GradientOnCpu.apply(ones(0, requires_grad=True)).sum().backward(),
    "'cuda' device type for generator": lambda: torch.rand(2, device=0, generator=torch.Generator()),
    "'cpu' device type for generator": lambda: torch.randperm(2, generator=torch.Generator("cuda")),
    "cannot pin": lambda: ones(0).pin_memory(),
    "expected torch.FloatTensor": lambda: torch.FloatTensor(ones(0)),
    "unsafe to autocast": autocast_binary_cross_entropy,
    "must have its parameters and buffers on device": lambda: nn.DataParallel(nn.Linear(2, 2))(ones(0)),
}


@pytest.mark.parametrize("message", OTHER_FAULTS)
def test_other_fault(message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        OTHER_FAULTS[message]()


class Scaled(nn.Module):
    def __init__(self, find_scale):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, device="cuda"))
        self.register_buffer("buffer", torch.ones(2, device="cuda"))
        self.attribute = torch.ones(2, device="cuda")
        self.aliases = (self.weight,)
        self.find_scale = find_scale

    def forward(self, batch):
        return batch * self.find_scale(self)


@pytest.mark.parametrize(
    "find_scale",
    [lambda module: module.attribute, lambda module: module.aliases[0], lambda _: torch.ones(2).cuda(0)],
)
def test_replica_that_reaches_for_the_first_gpu(find_scale):
    with pytest.raises(RuntimeError, match=f"(?s)replica 1 on device 1.*{MIXED}"):
        nn.DataParallel(Scaled(find_scale))(ones("cpu"))


@pytest.mark.parametrize(
    "find_scale", [lambda module: module.weight, lambda module: module.buffer, lambda _: torch.ones(2).cuda()]
)
def test_replica_that_stays_on_its_gpu(find_scale):
    assert nn.DataParallel(Scaled(find_scale))(ones("cpu")).tolist() == [[1, 1], [1, 1]]


def test_replica_has_no_parameters():
    with pytest.raises(StopIteration):
        nn.DataParallel(Scaled(lambda module: next(module.parameters())))(ones("cpu"))


def test_checks_hold_in_a_new_thread():
    errors = []

    def mix():
        with pytest.raises(RuntimeError, match=MIXED) as error:
            ones(0) + ones(1)
        errors.append(error)

    thread = threading.Thread(target=mix)
    thread.start()
    thread.join()
    assert errors


def test_forked_worker_cannot_use_cuda():
    ones(0)
    loader = torch.utils.data.DataLoader(
        [1], num_workers=1, collate_fn=lambda _: ones(0), multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        next(iter(loader))
