import pytest

from tests.rules.ddp.job import reported, script

RULE = "one-rank-stop"
STOPPER = """
class Stopper:
    def __call__(self, score):
        self.is_done = score < 0.1
stopper = Stopper()
stopper(loss.item())
if stopper.is_done:
    break
"""
PATIENCE = """
score = evaluate(model, {})
if score < best:
    best, waited = score, 0
else:
    waited += 1
if waited > 3:
    break
"""


@pytest.mark.parametrize(
    "lines",
    [
        "if loss.item() < 0.1:\n    break",
        PATIENCE.format("loader"),
        STOPPER,
        "if rank == 0:\n    if args.done():\n        break",
    ],
)
def test_a_rank_decides_alone(lines):
    assert reported(RULE, script(epoch=lines)) == ["break"]


@pytest.mark.parametrize(
    "lines",
    [
        "dist.all_reduce(loss)\nif loss.item() < 0.1:\n    break",
        PATIENCE.format("whole"),
        "if epoch * len(loader) + step > args.steps:\n    break",
        "if rank == 0:\n    for batch in whole:\n        break",
    ],
)
def test_look_alikes(lines):
    assert not reported(RULE, script(epoch=lines))
