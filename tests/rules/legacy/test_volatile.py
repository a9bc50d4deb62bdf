import pytest
import torch

from tests.helpers import as_files, findings, rewritten
from tests.rules.legacy.running import old_program, result_of

RULE = "volatile"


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
def test_the_fix_records_no_graph(lines):
    source = old_program(*lines, "result = test(nn.Linear(2, 2), torch.ones(2))")
    torch.manual_seed(0)
    before = result_of(source)
    torch.manual_seed(0)
    after = result_of(rewritten(source, RULE))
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
def test_what_cannot_be_fixed_safely(lines, safety):
    source = old_program(*lines)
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
def test_a_result_that_leaves_the_function(body, use, safety):
    statements = body.format("model(Variable(x, volatile=True))").split("; ")
    source = old_program("outs = []", "def encode(given=None):", *(f"    {line}" for line in statements), use)
    assert [finding.fix for finding in findings(source)] == [safety]


def test_look_alikes():
    assert not findings(old_program("def f(x): return Variable(x, volatile=False)"))
