import pytest

from tests.helpers import findings, rewritten
from tests.rules.legacy.running import fixed, installed, is_left_alone

RULE = "removed-keyword"
HEAD = "import json, numpy as np, torch\nfrom torch.optim.lr_scheduler import StepLR as Steps\n"
SGD = "sgd = torch.optim.SGD([torch.ones(1)], 1.0)\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("result = np.histogram([0, 2], 1, normed=True)[0][0]", 0.5),
        ("result = json.loads('1', encoding=('utf-8'))", 1),
        (f"{SGD}result = Steps(sgd, verbose=True, step_size=3).step_size", 3),
        (f"{SGD}result = Steps(\n    sgd,\n    3,  # epochs\n    verbose=True,\n).step_size", 3),
        (f"{SGD}result = Steps(\n    sgd, 3,  # a, b,\n    verbose=True).step_size", 3),
    ],
)
def test_it_runs_after_the_fix(code, expected):
    assert fixed(HEAD + code, RULE, TypeError) == expected


@pytest.mark.parametrize(
    "code",
    [
        "def make_grid(x, range): pass\nmake_grid(1, range=2)",
        "np.histogram([0], range=(0, 1)), np.load('a', encoding='latin1')",
        "try:\n    Steps(sgd, 3, verbose=True)\nexcept TypeError:\n    Steps(sgd, 3)",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


def test_the_value_and_the_release_decide(tmp_path):
    source = "from skimage.transform import rescale\n" + "".join(
        f"rescale(a, multichannel={value})\n" for value in ("True", "False", "flag")
    )
    new = installed(tmp_path / "new", "scikit_image-0.22.0")
    assert rewritten(source, RULE, libraries=new)["model.py"].decode().splitlines()[1:] == [
        "rescale(a, channel_axis=-1)",
        "rescale(a)",
        "rescale(a, multichannel=flag)",
    ]
    assert [finding.fix for finding in findings(source, RULE)] == ["unsafe", "safe", None]
    assert not findings(source, RULE, libraries=installed(tmp_path / "old", "scikit_image-0.18.3"))


@pytest.mark.parametrize("call", ["AdamW(p, {}, {})", "AdamW(p, {}, lr=1, {})", "AdamW(p,\n  {},\n  {},\n)"])
def test_two_arguments_of_one_call_are_dropped(call):
    source = "from torch.optim import AdamW\n" + call.format(
        "correct_bias=True", "no_deprecation_warning=True"
    )
    after = rewritten(source.encode(), RULE)["model.py"].decode()
    assert after.endswith(call.replace(", {}", "").replace("\n  {},", ""))
