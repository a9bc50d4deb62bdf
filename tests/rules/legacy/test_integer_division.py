import pytest

from tests.rules.legacy.running import fixed, is_left_alone

RULE = "integer-division"
HEAD = "import torch\nn, x = 5, torch.arange(6.0)\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("result = x[: n / 2].tolist()", [0, 1]),
        ("half = (n + 1) / 2\nresult = list(range(1, half - 1))", [1]),
        ("result = x.view(len(x) / 3, -1).shape", (2, 3)),
        ("best, flat = x.topk(2)\nbeams = flat / 3\nresult = x[beams].tolist()", [1, 1]),
        ("beams = x.topk(2)[1] / 3\nresult = x.index_select(0, beams.view(-1)).tolist()", [1, 1]),
    ],
)
def test_it_runs_after_the_fix(code, expected):
    assert fixed(HEAD + code, RULE, (TypeError, IndexError, RuntimeError)) == expected


@pytest.mark.parametrize(
    "code",
    [
        "x[: int(n / 2)], x[(x.argmax() / 2).long()], x.sum() / n, box.expand(n / 2)",
        "half = n / 2\nhalf = int(half)\nx[:half]",
        "names = {2.5: 'a'}\nnames[n / 2]",
        "import numpy as np\nnp.mgrid[-n / 2 : n / 2], table.loc[: n / 2], table.loc[: n / 2, 'a']",
        "best, flat = x.topk(2)\n(best / n).gather(0, flat), torch.gather(best / n, 0, flat)",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)
