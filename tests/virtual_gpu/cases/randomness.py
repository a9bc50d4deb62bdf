"""Each device draws from a generator of its own."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "rand": lambda device: torch.rand(32, device=device),
    "randperm": lambda device: torch.randperm(32, device=device),
    "like": lambda device: torch.randn_like(torch.empty(32, device=device)),
    "like elsewhere": lambda device: torch.randn_like(torch.empty(32), device=device),
    "in place": lambda device: torch.empty(32, device=device).normal_(),
    "dropout": lambda device: F.dropout(torch.ones(32, device=device)),
    "channel dropout": lambda device: F.dropout1d(torch.ones(32, 1, device=device)),
    "multinomial": lambda device: torch.ones(32, device=device).multinomial(32),
    "distribution": lambda device: torch.distributions.Gamma(torch.ones(32, device=device), 1).sample(),
    "attention": lambda device: F.scaled_dot_product_attention(
        *[torch.ones(1, 1, 8, 4, device=device)] * 3, dropout_p=0.5
    ),
}


def rand(device, **options):
    return torch.rand(4, device=device, **options).tolist()


def states():
    return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_advances_only_its_own_device(name):
    torch.manual_seed(1)
    before = states()
    second = DRAWS[name]("cuda:1").tolist()
    assert list(map(operator.ne, states(), before)) == [False, False, True]
    assert DRAWS[name]("cuda:0").tolist() == second
    assert DRAWS[name]("cpu").tolist() != second
    assert DRAWS[name]("cuda:1").tolist() != second


def test_cuda_seed_is_for_the_current_device():
    torch.manual_seed(1)
    with torch.cuda.device(1):
        torch.cuda.manual_seed(2)
        assert torch.cuda.initial_seed() == 2
    assert [generator.initial_seed() for generator in torch.cuda.default_generators] == [1, 2]
    torch.cuda.manual_seed_all(3)
    assert (torch.initial_seed(), torch.cuda.initial_seed()) == (1, 3)


def test_state_can_be_restored_on_any_gpu():
    state = torch.cuda.get_rng_state(0)
    torch.cuda.set_rng_state(state, "cuda:1")
    assert state.is_cpu
    assert rand(0) == rand(1)


def test_fork_rng():
    with torch.random.fork_rng(devices=[1]):
        inside = rand("cpu"), rand(1), rand(0)
    assert (rand("cpu"), rand(1)) == inside[:2]
    assert rand(0) != inside[2]


def test_own_generator():
    generator = torch.Generator(device="cuda:1").manual_seed(5)
    duplicate = copy.deepcopy(generator)
    torch.manual_seed(5)
    assert isinstance(generator, torch.Generator)
    assert generator.device == duplicate.device == torch.device("cuda:1")
    assert rand(1, generator=generator) == rand(1, generator=duplicate) == rand(1)


def test_checkpointing_replays_the_dropout_mask():
    leaf = torch.ones(64, device=1, requires_grad=True)
    output = checkpoint(F.dropout, leaf, use_reentrant=True)
    output.sum().backward()
    assert leaf.grad.tolist() == output.tolist()


def test_threaded_dropout_equals_one_device_after_the_other():
    model = nn.Sequential(*[nn.Dropout(0.01) for _ in range(100)])
    batch = torch.ones(2, 5000)
    torch.manual_seed(0)
    torch.cuda.default_generators[1].manual_seed(1)
    before = torch.cuda.get_rng_state_all()
    expected = [model(batch[index].cuda(index)).tolist() for index in range(2)]
    torch.cuda.set_rng_state_all(before)
    assert nn.DataParallel(model)(batch).tolist() == expected
