import pytest

from tests.rules.ddp.job import reported, script

RULE = "one-rank-call"


@pytest.mark.parametrize(
    "test", ["rank == 0", "dist.get_rank() == 0 and epoch", "args.local_rank in [-1, 0]", "args.is_master"]
)
@pytest.mark.parametrize("call", ["model(data)", "evaluate(model, whole)"])
def test_one_rank_calls_the_wrapper(test, call):
    assert reported(RULE, script(epoch=f"if {test}:\n    {call}")) == [call]


@pytest.mark.parametrize(
    "source",
    [
        script(epoch="evaluate(model, whole)\nif rank == 0:\n    evaluate(model.module, whole)"),
        script(epoch="if rank == 0:\n    net(data)\n    torch.save(model.state_dict(), 'a')"),
        script(epoch="if rank == 0:\n    print(model(data))\nelse:\n    model(data)"),
        script(epoch="if args.local_rank in [-1, 0]:\n    if args.local_rank == -1:\n        model(data)"),
        script(epoch="if args.local_rank == -1 or epoch == 0:\n    model(data)"),
        script(epoch="if rank == 0:\n    evaluate(model, whole)", net="nn.Linear(1, 1)"),
        script(epoch="if rank == 0:\n    evaluate(model, whole)", net="args.build()"),
    ],
)
def test_look_alikes(source):
    assert not reported(RULE, source)
