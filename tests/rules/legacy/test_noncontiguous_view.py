import pytest

from tests.helpers import findings
from tests.rules.legacy.running import fixed, is_left_alone

RULE = "noncontiguous-view"
HEAD = "import torch\nfrom torch import nn\nx = torch.arange(6).view(2, 3)\n"
SPLIT = """
class Net(nn.Module):
    def forward(self, words):
        return words.view(-1)
model = nn.DataParallel(Net(){})
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("y = x.t()\nhits = y.eq(3)\nresult = hits[:2].view(-1)", [0, 1, 0, 0]),
        ("y = x.T\nhits = y == 3\nresult = hits[:2].view(-1)", [0, 1, 0, 0]),
        ("result = (2 * x[None].permute(0, 2, 1)).float().view(1, -1)[0]", [0, 6, 2, 8, 4, 10]),
        (SPLIT.format(", dim=1") + "result = model(x.chunk(2, 1)[0])", [0, 1, 3, 4]),
    ],
)
def test_it_runs_after_the_fix(code, expected):
    assert fixed(HEAD + code, RULE, RuntimeError).tolist() == expected


@pytest.mark.parametrize(
    "code",
    [
        "x.t().contiguous().float().view(-1), x.t().float().contiguous().view(-1)",
        "x.t().float().view(3, 2, 1), x.t().float().view(3, -1), x.t().float().view(torch.int32)",
        "(x @ x.t()).view(-1), x.t().sum(0).view(-1), x.t()[0].float().view(-1)",
        SPLIT.format(""),
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


@pytest.mark.parametrize("write", ["flat[0] = 1", "flat.zero_()"])
def test_a_view_that_is_written_to_has_no_fix(write):
    assert [it.fix for it in findings(f"{HEAD}flat = (x.t() * 2).view(-1)\n{write}", RULE)] == [None]
