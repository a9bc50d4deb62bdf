from tests.helpers import findings, rewritten
from tests.rules.legacy.running import fixed, old_program

RULE = "async-keyword"


def test_it_runs_after_the_fix():
    source = old_program("result = torch.ones(1).to('cpu', async = True).item(), 'async=True'")
    assert fixed(source, RULE, SyntaxError) == (1, "async=True")
    assert b"non_blocking = True" in rewritten(source, RULE)["model.py"]


def test_look_alikes():
    assert not findings(old_program("async def f(): return 'async=True'"))


def test_an_argument_of_another_function_is_reported():
    assert [finding.fix for finding in findings("send(message, async=True)", RULE)] == [None]
