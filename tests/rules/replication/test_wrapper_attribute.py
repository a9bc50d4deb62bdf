from tests.helpers import findings
from tests.rules.replication.programs import WRAPPED, each, each_sample_case, program

RULE = "wrapper-attribute"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


def test_unwrapped_after_either_wrap_is_left_alone(two_gpus):
    case = program(
        "return x",
        """
        def wrapped(inner, ranks):
            if ranks: inner = nn.parallel.DistributedDataParallel(inner)
            elif torch.cuda.device_count() > 1: inner = nn.DataParallel(inner)
            return inner
        def bare(outer): return outer.module if hasattr(outer, "module") else outer
        class Trainer:
            def __init__(self):
                self.model = net
                self.model = wrapped(self.model, 0)
            def restart(self): self.model = wrapped(self.model, 0)
            def layer(self): return bare(self.model).linear
        Trainer().layer()
        """,
        wrap="net",
    )
    two_gpus.left_alone(case)


@each(
    methods_of_every_module="model.train(); model.register_forward_hook(print); list(model.parameters())",
    checked_with_isinstance="first = model.module[0] if isinstance(model, nn.DataParallel) else model[0]",
    same_condition="bare = model.module if torch.cuda.device_count() > 1 else model\nbare[0]",
    unwrapped_with_getattr="getattr(model, 'module', model)[0]",
    unwrapped_first="if hasattr(model, 'module'):\n    model = model.module\nmodel[0]",
    unwrapped_by_a_helper=(
        "def inner(m):\n    if isinstance(m, nn.DataParallel):\n        return m.module\n"
        "    return m\ninner(model)[0]"
    ),
    set_on_the_wrapper="model.best = 0\nprint(model.best)",
    checked_with_hasattr="if hasattr(model, 'scale'):\n    print(model.scale)",
)
def test_not_reported(case):
    assert not findings((WRAPPED + case).encode(), "replication")
