import pytest

from tests.helpers import findings, rewritten
from tests.rules.ddp.job import reported, script

RULE = "replaced-parameter"


@pytest.mark.parametrize(
    "line",
    [
        "model.module.head = nn.Linear(1, 2).cuda()",
        "net[0] = nn.Sequential(nn.ReLU(), nn.Linear(1, 2))",
        "model.module[0].weight = nn.Parameter(torch.ones(1, 1))",
    ],
)
def test_new_parameters_after_the_wrap(line):
    assert reported(RULE, script(setup=line)) == [line]


@pytest.mark.parametrize(
    "lines",
    [
        "net.head = nn.Linear(1, 2)\nmodel = DDP(net)",
        "model.module.drop = nn.Dropout()\nmodel.require_backward_grad_sync = False",
        "net[0].weight.data = nn.Parameter(torch.ones(1, 1))",
        "net.scale = nn.Parameter(torch.ones(1), requires_grad=False)",
    ],
)
def test_look_alikes(lines):
    assert not reported(RULE, script(setup=lines))


def test_these_rules_are_quiet_on_a_converted_script():
    original = script(epoch="if loss.item() < 0.1:\n    break").replace("DDP(net)", "nn.DataParallel(net)")
    lines = [
        line for line in original.replace("sampler=sampler", "").splitlines() if "Distributed" not in line
    ]
    converted = rewritten("\n".join([*lines, "main([], 0, None)"]).encode(), "ddp")
    assert b"ddp.parallelize" in converted["model.py"]
    assert not findings(converted, "ddp")
