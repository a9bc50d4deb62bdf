from tests.helpers import findings
from tests.rules.replication.programs import WRAPPED, each, each_sample_case, program

RULE = "wrapper-attribute"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


ON_SEVERAL = "nn.DataParallel(net) if torch.cuda.device_count() > 1 else net"


@each(
    never_set_by_the_model=("", "nn.DataParallel(net)", "safe"),
    ignored_on_several_gpus=("self.gain = 1", ON_SEVERAL, "safe"),
    ignored_on_one_gpu_too=("self.gain = 1", "nn.DataParallel(net)", "unsafe"),
)
def test_a_value_that_is_set_on_the_wrapper_reaches_the_model(two_gpus, case):
    setup, wrap, fix = case
    use = "model.gain = 2\nmodel.gain += 1\nagree(model(x), x * 3)\nassert model.gain == 3"
    two_gpus.fixed(program("return x * self.gain", use, setup, wrap=wrap), RULE, fix)


@each(
    not_read_by_the_model="model.epoch = 2\nagree(model(x), x * model.epoch / 2)",
    set_on_both="model.gain = model.module.gain = 2\nagree(model(x), x * model.gain)",
    an_attribute_of_every_module="model.training = False\nagree(model(x), x)",
)
def test_other_values_stay_on_the_wrapper(two_gpus, case):
    two_gpus.left_alone(program("return x * self.gain * self.training", case, "self.gain = 1"))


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
