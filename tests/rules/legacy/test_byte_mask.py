import pytest

from tests.rules.legacy.running import fixed, is_left_alone

RULE = "byte-mask"
HEAD = "import torch\nfrom torch import nn\nx = torch.tensor([1.0, 2.0])\n"
LAYER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([[1, 0]], dtype=torch.uint8))
    def forward(self, x):
        return hide(x, mask=self.mask[0])
def hide(x, mask=None):
    return x.masked_fill(mask, 0)
result = Net()(x)
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("result = x.masked_fill((x < 2).byte(), 0)", [0, 2]),
        ("mask = torch.ByteTensor([1, 0])\nresult = x.masked_fill(1 - mask, mask.sum() + 4)", [1, 5]),
        ("mask = torch.ByteTensor([1, 0])\nresult = x.masked_fill(~mask, 0)", [1, 0]),
        ("mask = (x < 2).type(torch.uint8)\nother = ~mask\nresult = torch.masked_select(x, other[:])", [2]),
        ("result = (1 - x.eq(1)) + (1 - (x > 2))", [1, 2]),
        ("result = x.masked_fill((1 - x.eq(1)) + (1 - x.lt(3)), 0)", [1, 0]),
        (LAYER, [0, 2]),
        ("mask = x.eq(1)\nresult = x.masked_fill(1 - mask, 0)", [1, 0]),
        ("result = x * (1 - (x > 1)).float()", [1, 0]),
    ],
)
def test_it_runs_after_the_fix(code, expected):
    assert fixed(HEAD + code, RULE, RuntimeError).tolist() == expected


@pytest.mark.parametrize(
    "code",
    [
        "image = x.byte()\nimage.masked_fill(image == 0, 1), ~image",
        "mask = x.byte()\nx.masked_fill(mask.bool(), 0), x.masked_fill(mask.to(torch.bool), 0)",
        "import numpy as np\n1 - (np.ones(2) > 0), 1 - (len(x) > 0), 1 - x.eq(1).float()",
        "import operator, pandas\ntable = pandas.read_csv('a')\n1 - table.a.eq(0), 1 - operator.eq(1, 2)",
        "mask = x.eq(1)\nmask = mask.float()\n1 - mask",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)
