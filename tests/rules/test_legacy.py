"""Code for torch 0.3 fails or wastes memory before the fixes, and runs after them."""

import runpy
import sys

import pytest
import torch

from tests.helpers import as_files, findings, rewritten, write

HEAD = "import torch\nfrom torch import nn\nfrom torch.autograd import Variable\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_files(files):
        monkeypatch.syspath_prepend(write(tmp_path, files))
        sys.modules.pop("ddp_support", None)
        return runpy.run_path(tmp_path / "model.py")["result"]

    yield run_files
    sys.modules.pop("ddp_support", None)


def program(*lines):
    return (HEAD + "\n".join(lines) + "\n").encode()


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
    "async": (
        ["result = torch.ones(1).to('cpu', async = True).item(), 'async=True'"],
        "non_blocking = True",
        (1, "async=True"),
    ),
    "type of a variable": (
        [
            "def detached(state):",
            "    return state.detach() if type(state) is Variable else tuple(map(detached, state))",
            "result = len(detached((torch.ones(2), torch.ones(2))))",
        ],
        "isinstance(state, torch.Tensor)",
        2,
    ),
}


@pytest.mark.parametrize(("lines", "code", "expected"), FAILING.values(), ids=FAILING)
def test_fails_before_and_runs_after(run, lines, code, expected):
    with pytest.raises((IndexError, AttributeError, SyntaxError, TypeError)):
        run(program(*lines))
    after = rewritten(program(*lines), "legacy")
    assert code in after["model.py"].decode()
    assert run(after) == expected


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
def test_a_loss_with_one_dimension_stays_a_tensor(run, use):
    source = program("score = eval('torch.ones(1, requires_grad=True)')", "score.backward()", use)
    assert run(source) == run(rewritten(source, "legacy")) == 1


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
        "def f(x): return isinstance(x, Variable), Variable(x), Variable(x, volatile=False)",
        "async def f(): return 'async=True'",
    ],
)
def test_look_alikes(line):
    assert not findings(program(line))


@pytest.mark.filterwarnings("ignore:volatile")
@pytest.mark.parametrize(
    "lines",
    [
        ["def test(model, x):", "    x = Variable(x, volatile=True).float()", "    return model(x)"],
        [
            "def batch(x, evaluation=False):",
            "    return Variable(x, volatile=evaluation)",
            "def test(model, x):",
            "    return model(batch(x, evaluation=True))",
        ],
        [
            "def test(model, x):",
            "    model(Variable(x)).sum().backward()",
            "    sample = model(Variable(x, volatile=True))",
            "    return sample",
        ],
    ],
    ids=["evaluation function", "helper with a flag", "beside training"],
)
def test_volatile_records_no_graph(run, lines):
    source = program(*lines, "result = test(nn.Linear(2, 2), torch.ones(2))")
    torch.manual_seed(0)
    before = run(source)
    torch.manual_seed(0)
    after = run(rewritten(source, "legacy"))
    assert before.requires_grad and not after.requires_grad
    assert torch.equal(before, after)


@pytest.mark.parametrize(
    ("lines", "safety"),
    [
        (["def f(g, d, z):", "    fake = g(Variable(z, volatile=True))", "    d(fake).backward()"], "unsafe"),
        (
            [
                "def f(model, x, test):",
                "    if test:",
                "        x = Variable(x, volatile=True)",
                "    return model(x)",
            ],
            None,
        ),
        (["def f(x):", "    return Variable(x, volatile=True)"], None),
    ],
    ids=["gradients flow today", "trains too", "returned"],
)
def test_volatile_that_cannot_be_fixed_safely(lines, safety):
    source = program(*lines)
    assert [finding.fix for finding in findings(source)] == [safety]
    assert rewritten(source) == as_files(source)


@pytest.mark.parametrize(
    ("body", "use", "safety"),
    [
        ("found = []; found.append({}); return found", "sum(encode()).backward()", "unsafe"),
        ("found = []; found.append({}); return found", "print(sum(encode()))", "safe"),
        ("outs.extend([{}])", "encode(); torch.stack(outs).backward()", "unsafe"),
        ("given.append({})", "encode(outs); outs[0].backward()", "unsafe"),
        ("outs.append({})", "encode(); (model(x) / len(outs)).backward()", "safe"),
        ("outs.append({}.detach())", "encode(); (model(x) - outs[0]).backward()", "safe"),
        ("yield {}", "for out in encode(): out.backward()", None),
        ("yield {}", "for out in encode(): print(out)", "safe"),
    ],
)
def test_volatile_result_that_is_handed_on(body, use, safety):
    statements = body.format("model(Variable(x, volatile=True))").split("; ")
    source = program("outs = []", "def encode(given=None):", *(f"    {line}" for line in statements), use)
    assert [finding.fix for finding in findings(source)] == [safety]
