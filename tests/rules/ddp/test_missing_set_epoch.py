import pytest

from tests.rules.ddp.job import reported, script

RULE = "missing-set-epoch"


def test_a_sampler_that_never_learns_the_epoch():
    assert reported(RULE, script()) == ["sampler = DistributedSampler(data)"]


@pytest.mark.parametrize(
    "source",
    [
        script(epoch="sampler.set_epoch(epoch + 1)"),
        script(epoch="loader.sampler.set_epoch(epoch + 1)"),
        script(sampler=", shuffle=False"),
        script().replace("loss.backward()", "print(loss)"),
        script().replace("for epoch in range(9)", "if args"),
    ],
)
def test_look_alikes(source):
    assert not reported(RULE, source)
