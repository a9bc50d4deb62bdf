import numpy
import pytest

from tests.helpers import findings
from tests.rules.legacy.running import fixed, is_left_alone

RULE = "sum-argument"
HEAD = "import numpy as np\nimport torch\n"


@pytest.mark.skipif(numpy.lib.NumpyVersion(numpy.__version__) < "2.4.0", reason="older releases take one")
def test_it_runs_after_the_fix():
    assert fixed(HEAD + "result = np.sum(np.prod(it) for it in [(2, 3), (4,)])", RULE, TypeError) == 10


def test_a_list_of_losses_keeps_its_gradient():
    code = "w = torch.ones(2, requires_grad=True)\ntorch.sum([(w * k).mean() for k in (2, 4)]).backward()\n"
    assert fixed(HEAD + code + "result = w.grad.tolist()", RULE, TypeError) == [3, 3]


@pytest.mark.parametrize(
    "code", ["np.sum([it for it in (1, 2)])", "table.sum(it for it in (1, 2))", "torch.sum(x), x.sum([1, 2])"]
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


def test_a_file_with_its_own_sum_gets_no_fix():
    [finding] = findings(HEAD + "sum = np.sum(it for it in (1, 2))", RULE)
    assert finding.fix is None
