from tests.helpers import findings, rewritten
from tests.rules.legacy.running import fixed, old_program

RULE = "variable-type"


def test_it_runs_after_the_fix():
    source = old_program(
        "def detached(state):",
        "    return state.detach() if type(state) is Variable else tuple(map(detached, state))",
        "result = len(detached((torch.ones(2), torch.ones(2))))",
    )
    assert fixed(source, RULE, TypeError) == 2
    assert b"isinstance(state, torch.Tensor)" in rewritten(source, RULE)["model.py"]


def test_look_alikes():
    assert not findings(old_program("def f(x): return isinstance(x, Variable), Variable(x)"))
