import pytest

from tests.rules.replication.programs import assert_only_reported, each, each_sample_case, module, program

RULE = "cpu-tensor"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@each(
    a_global_that_is_changed_in_place=module(
        "pass", "self.total.data.add_(x.sum(0)); return x", "total = torch.zeros(4)"
    ),
    lengths_that_must_stay_on_the_cpu=module(
        "pass",
        "n = torch.ones(len(x)); return nn.utils.rnn.pack_padded_sequence(x, n), x[:, 0, 0] / n",
    ),
    combined_with_a_cpu_tensor_first=module("pass", "sizes = x.cpu() * torch.ones(4); return x + sizes"),
)
def test_reported_without_a_fix(case):
    assert_only_reported(case, RULE)


def test_table_that_is_also_a_parameter_is_left_alone(two_gpus):
    case = program(
        "return x + table().to(x.device) + self.table",
        setup="self.table = nn.Parameter(table())",
        above="def table(): return torch.ones(4)",
    )
    two_gpus.left_alone(case)


def test_a_draw_from_a_cpu_generator_is_moved_afterwards(two_gpus):
    case = program("return x + torch.rand(4, generator=torch.Generator().manual_seed(0))")
    assert "manual_seed(0)).to(x.device)" in two_gpus.fixed(case, RULE)


@pytest.mark.parametrize(
    ("forward", "becomes"),
    [
        ("return x * (x > 0).type(torch.FloatTensor)", "x * (x > 0).float()"),
        (
            "return x + x.ge(0).type(torch.LongTensor) - 2 * x.lt(0).type(torch.LongTensor)",
            "x + x.ge(0).long() - 2 * x.lt(0).long()",
        ),
        (
            "return x + (x.ge(0).type(torch.FloatTensor) - torch.ones(4))",
            "(x.ge(0).float() - torch.ones(4, device=x.device))",
        ),
        ("return x + torch.arange(4).type(torch.FloatTensor)", ".type(torch.FloatTensor).to(x.device)"),
    ],
)
def test_a_cast_that_moves_to_the_cpu(two_gpus, forward, becomes):
    assert becomes in two_gpus.fixed(program(forward), RULE)


@pytest.mark.parametrize(
    "forward",
    [
        "return x * (x > 0).type(torch.FloatTensor).to(x.device)",
        "return x * (x > 0).type(torch.float32)",
        "return x[:, x.new_ones(4).type(torch.LongTensor)]",
        "return x / x.new_ones(4).sum().type(torch.FloatTensor)",
        "return x + float(x.detach().type(torch.FloatTensor).numpy().size > 0)",
        "return (x.type(torch.FloatTensor) + torch.ones(4)).to(x.device)",
    ],
)
def test_a_cast_that_works_is_left_alone(two_gpus, forward):
    two_gpus.left_alone(program(forward))
