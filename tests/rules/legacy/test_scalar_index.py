import pytest

from tests.helpers import findings, rewritten
from tests.rules.legacy.running import fixed, old_program, result_of

RULE = "scalar-index"
FAILING = {
    "reduction": (["result = torch.ones(3).sum().data[0]"], ".sum().item()", 3),
    "criterion": (
        [
            "criterion = nn.L1Loss()",
            "loss = criterion(torch.ones(2), torch.zeros(2))",
            "result = loss.data[0]",
        ],
        "loss.item()",
        1,
    ),
    "through NumPy": (["result = torch.ones(2).mean().data.cpu().numpy()[0]"], ".mean().item()", 1),
    "arithmetic": (["a = torch.ones(2).sum()", "result = (a + 2 * a).data[0]"], "(a + 2 * a).item()", 6),
    "backpropagated": (
        [
            "def step(compute):",
            "    loss = compute()",
            "    loss.backward()",
            "    return loss.data[0]",
            "result = step(eval('lambda: torch.ones(2, requires_grad=True).sum()'))",
        ],
        "loss.item()",
        2,
    ),
    "accuracy": (
        [
            "def accuracy(hits):",
            "    return [hits[:1].reshape(-1).float().sum(0).mul_(50.0)]",
            "(top,) = accuracy(eval('torch.ones(2, 2)'))",
            "result = top[0] + Variable(torch.zeros(2)).sum().data[0]",
        ],
        "top.item()",
        100,
    ),
    "a float when nothing is added": (
        [
            "def penalty(weights):",
            "    total = 0.0",
            "    for weight in weights:",
            "        total += weight.sum()",
            "    return total",
            "result = [penalty(weights).data[0] for weights in ([], [torch.ones(2)])]",
        ],
        "ddp.first_item(penalty(weights))",
        [0, 2],
    ),
    "a scalar or a batch": (
        ["result = [eval(code).data[0] * 2 for code in ('torch.tensor(2)', 'torch.tensor([3, 4])')]"],
        "ddp.first_item(eval(code))",
        [4, 6],
    ),
    "a tensor's method follows": (["result = torch.ones(3).sum().data[0].item()"], ".sum().data.item()", 3),
    "backpropagated and collected": (
        [
            "loss, history = eval('torch.ones(2, requires_grad=True).sum()'), []",
            "loss.backward()",
            "history.append(loss.data[0])",
            "result = torch.tensor(history).tolist()",
        ],
        "history.append(loss.item())",
        [2],
    ),
}


@pytest.mark.parametrize(("lines", "code", "expected"), FAILING.values(), ids=FAILING)
def test_it_runs_after_the_fix(lines, code, expected):
    assert fixed(old_program(*lines), RULE, (IndexError, AttributeError)) == expected
    assert code in rewritten(old_program(*lines), RULE)["model.py"].decode()


@pytest.mark.parametrize(
    "use",
    [
        "result = score.data[0].item()",
        "history = []\nhistory.append(score.detach().cpu()[0])\nresult = torch.stack(history).item()",
        "result = torch.stack([score.data[0]]).item()",
        "def last(): return score.data[0]\nresult = last().item()",
        "total = 0\ntotal += score.data[0] / 2\nresult = total.item() * 2",
    ],
)
def test_a_loss_with_one_dimension_stays_a_tensor(use):
    source = old_program("score = eval('torch.ones(1, requires_grad=True)')", "score.backward()", use)
    assert result_of(source) == result_of(rewritten(source, RULE)) == 1


@pytest.mark.parametrize(
    "line",
    [
        "first = torch.ones(2, 3).data[0]",
        "def f(x): x.data[0] = 1",
        "def f(x): x.data[0] += 1",
        "def f(x): return x.data[0][1]",
        "def f(x): return x.data[0].numpy()",
        "def f(x): return x.data[1], x.data[0, 1], x.data[0:1]",
        "def f(batch): return batch.numpy()[0]",
        "def f(x): rows, columns = x.data[0]",
        "class Rows:\n    data = [1]\n    def head(self): return self.data[0]",
    ],
)
def test_look_alikes(line):
    assert not findings(old_program(line))
