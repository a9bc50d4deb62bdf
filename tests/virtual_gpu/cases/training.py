"""Healthy training gives the same bits on a virtual GPU as on a CPU without the emulation."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from migrate_ddp.injected.virtual_gpu import ROUNDING_VARIABLE, is_older


@contextlib.contextmanager
def plain_cpu():
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(8, 4, batch_first=True, bidirectional=True)

    def forward(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[:, 0], [8, 5, 5, 2], batch_first=True)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(self.layer(packed)[0], batch_first=True)
        assert lengths.is_cpu
        return padded + self.layer(batch[:, 1])[0]


class Checkpointed(nn.Linear):
    def forward(self, batch):
        hidden = checkpoint(super().forward, batch, use_reentrant=False)
        return checkpoint(super().forward, hidden, use_reentrant=True)


class Penalised(nn.Linear):
    def forward(self, batch):
        batch = batch.clone().requires_grad_()
        return torch.autograd.grad(super().forward(batch).tanh().sum(), batch, create_graph=True)[0]


class Lookup(nn.Embedding):
    def forward(self, batch):
        return super().forward(batch.argmax(-1))


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Linear(3, 2))


MODELS = {
    "convolutional": convolutional,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "transformer": lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 8, dropout=0)),
    "checkpointed": lambda: Checkpointed(8, 8),
    "double backward": lambda: Penalised(8, 8),
    "embedding": lambda: Lookup(8, 3),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 3)),
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "adamw": torch.optim.AdamW,
    "fused adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


def train(make_model, make_optimizer, device, clip=True):
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 2, 8, 8).to(device)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    assert {str(parameter.device) for parameter in model.parameters()} == {device}
    return {name: value.tolist() for name, value in model.state_dict().items()}


def assert_same_as_on_cpu(make_model, make_optimizer, **options):
    with plain_cpu():
        expected = train(make_model, make_optimizer, "cpu", **options)
    assert train(make_model, make_optimizer, "cuda:1", **options) == expected


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    assert_same_as_on_cpu(MODELS[name], OPTIMIZERS["sgd"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    assert_same_as_on_cpu(convolutional, OPTIMIZERS[name])


def test_sparse_adam():
    assert_same_as_on_cpu(lambda: Lookup(8, 3, sparse=True), torch.optim.SparseAdam, clip=False)


def test_data_parallel_sums_the_gradients_of_its_chunks():
    batch = torch.randn(5, 2, 8, 8)
    model = convolutional()
    with plain_cpu():
        output = torch.cat([model(chunk) for chunk in batch.chunk(2)])
        expected = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    gathered = nn.DataParallel(model.cuda())(batch)
    gathered.square().sum().backward()
    assert gathered.device == torch.device("cuda:0")
    assert gathered.tolist() == output.tolist()
    assert [parameter.grad.tolist() for parameter in model.parameters()] == [g.tolist() for g in expected]


def test_model_split_over_three_devices():
    layers = {device: nn.Linear(2, 2).to(device) for device in ("cpu", "cuda:0", "cuda:1")}
    parameters = [parameter for layer in layers.values() for parameter in layer.parameters()]
    hidden = torch.ones(1, 2)
    for device, layer in layers.items():
        hidden = layer(hidden.to(device))
    hidden.sum().backward()
    nn.utils.clip_grad_norm_(parameters, 1)
    torch.optim.Adam(parameters).step()
    assert [layer.weight.grad.device for layer in layers.values()] == [torch.device(name) for name in layers]


def test_cpu_scalar_parameter_used_on_both_gpus():
    scale = torch.tensor(2.0, requires_grad=True)
    first, second = scale * torch.ones(2, device=0), torch.ones(3, device=1) / scale
    (first.sum() + second.sum().to(0)).backward()
    assert (scale.grad.item(), scale.grad.device.type) == (1.25, "cpu")


def test_copy_between_devices_returns_the_gradient():
    source = torch.ones(2, requires_grad=True)
    target = torch.zeros(2, 2, device=1)
    target[0] = source * source
    target[1].copy_(source)
    target.sum().backward()
    assert (source.grad.tolist(), source.grad.device.type) == ([3, 3], "cpu")


def test_custom_backward_gets_zeros_on_the_device_of_an_unused_output():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            return first.clone(), second.clone()

        @staticmethod
        def backward(ctx, first, second):
            assert (torch.cuda.current_device(), first.device.index, second.device.index) == (1, 1, 0)
            return first * 2, second * 2

    first, second = (torch.ones(2, device=index, requires_grad=True) for index in (1, 0))
    Pair.apply(first, second)[0].sum().backward()
    assert (first.grad.tolist(), second.grad.tolist()) == ([2, 2], [0, 0])


def test_ctc_loss_takes_lengths_from_the_cpu():
    scores = torch.randn(6, 2, 4, device=1, requires_grad=True)
    targets = torch.ones(2, 2, dtype=torch.long)
    F.ctc_loss(scores.log_softmax(2), targets, torch.tensor([6, 6]), torch.tensor([2, 2])).backward()
    assert scores.grad.device == scores.device


def test_mixed_precision():
    model = nn.DataParallel(nn.Linear(2, 2).cuda())
    before = model.module.bias.tolist()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=4)
    with torch.autocast("cuda"):
        output = model(torch.ones(4, 2))
        assert (output.dtype, output.softmax(1).dtype) == (torch.float16, torch.float32)
        assert nn.LSTM(2, 2).cuda()(torch.ones(1, 1, 2).cuda())[0].dtype == torch.float16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert model.module.bias.tolist() == pytest.approx([value - 0.4 for value in before], abs=1e-6)


def test_autocast_joins_tensors_of_the_other_half_precision():
    half = torch.ones(2, dtype=torch.float16, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.cat([half, half]).dtype == torch.float16


def test_cpu_autocast_leaves_gpus_alone():
    with torch.autocast("cpu"):
        results = [torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device) for device in ("cpu", 0)]
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32]


def test_compiled_model_keeps_its_wrapper_and_its_checks():
    model = torch.compile(nn.Linear(2, 2).cuda(1), mode="reduce-overhead", fullgraph=True)
    assert list(model.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    assert model(torch.ones(2, device=1)).device.index == 1
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(2, device=0))


def test_function_transforms():
    gradients = torch.vmap(torch.func.grad(lambda row: row.to(1).square().sum()))(torch.ones(3, 2, device=0))
    assert (gradients.device.index, gradients.tolist()) == (0, [[2, 2]] * 3)


def test_loader_with_workers_and_pinned_memory():
    torch.ones(1, device=0)
    batches = list(torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, pin_memory=True))
    assert [(batch.tolist(), batch.is_pinned(), batch.is_cpu) for batch in batches] == [
        ([0, 1], True, True),
        ([2, 3], True, True),
    ]


class SeesPinning:
    def __init__(self, samples):
        pass

    def pin_memory(self):
        return torch.cuda.current_device()


def test_new_threads_start_on_the_first_gpu_and_the_pin_thread_follows_its_loader():
    loader = torch.utils.data.DataLoader([0], num_workers=1, pin_memory=True, collate_fn=SeesPinning)
    with torch.cuda.device(1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.cuda.current_device).result() == 0
        pool.submit(torch.cuda.set_device, 0).result()
        # Some older releases of torch leave the pin thread on GPU 0.
        assert list(loader) == [1] or is_older(torch.__version__, "2.13")


@pytest.mark.parametrize(("current", "device", "expected"), [(0, 1, 1), (1, 0, 0), (1, 1, 1), (1, "cpu", 1)])
def test_gradient_hooks_run_with_the_gpu_of_their_tensor(current, device, expected):
    seen = []
    leaf = torch.ones(2, device=device, requires_grad=True)
    for register in (leaf.register_hook, leaf.register_post_accumulate_grad_hook):
        register(lambda _: seen.append(torch.cuda.current_device()))
    with torch.cuda.device(current):
        leaf.sum().backward()
        assert (seen, torch.cuda.current_device()) == ([expected] * 2, current)


ROUNDED = {
    "product": torch.mm,
    "batched product": lambda first, second: first[None] @ second[None],
    "linear": lambda first, second: F.linear(first, second, torch.zeros_like(second[0])),
    "convolution": lambda first, second: F.conv1d(first[..., None], second[..., None]),
}


def result_and_gradients(function, device):
    inputs = [torch.arange(1.0, 65).view(8, 8).to(device).requires_grad_() for _ in range(2)]
    result = function(*inputs)
    return torch.stack(
        [part.cpu().view(8, 8) for part in (result, *torch.autograd.grad(result.sum(), inputs))]
    )


@pytest.mark.parametrize("name", ROUNDED)
def test_each_gpu_rounds_in_its_own_way(name, monkeypatch):
    exact = result_and_gradients(ROUNDED[name], 0)
    monkeypatch.setenv(ROUNDING_VARIABLE, "1e-3")
    states = torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
    cpu, first, second, again = (result_and_gradients(ROUNDED[name], device) for device in ("cpu", 0, 1, 1))
    assert cpu.equal(exact) and second.equal(again)
    assert not any(map(torch.equal, first, second))
    assert all(0.5e-3 < error.abs().max() < 1.001e-3 for error in first / exact - 1)
    assert states == (torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist())
    assert result_and_gradients(torch.mul, 0).equal(result_and_gradients(torch.mul, "cpu"))
