from tests.helpers import findings
from tests.rules.replication.programs import assert_only_reported, each, module, program

RULE = "forward-state"


def running(forward):
    use = "x = x[:3].repeat(2, 1)\nalone = Net().cuda()\nmodel(x), alone(x)\nagree(net.mean, alone.mean)"
    return program(forward, use, "self.register_buffer('mean', torch.zeros(4))")


@each(
    average=running("self.mean = 0.9 * self.mean + x.mean(0)\nreturn x"),
    through_a_variable=running("new = self.mean / 2 + x.mean(0)\nself.mean = new.detach()\nreturn x"),
    for_evaluation=running("if self.training: self.mean = x.mean(0)\nreturn x - self.mean"),
    without_gradients=running("with torch.no_grad(): self.mean = self.mean.lerp(x.mean(0), 0.1)\nreturn x"),
)
def test_a_buffer_is_updated_in_place(two_gpus, case):
    two_gpus.fixed(case, RULE, "unsafe")


def test_a_buffer_that_grows_is_reported(two_gpus):
    two_gpus.reported(running("self.mean = torch.cat([self.mean, x[0]])\nreturn x"), RULE)


def test_a_buffer_that_is_updated_in_place_is_left_alone(two_gpus):
    two_gpus.left_alone(running("self.mean.mul_(0.9).add_(x.mean(0))\nreturn x"))


@each(
    counter=module("self.steps = 0", "self.steps += 1; return x / self.steps"),
    activations_for_a_later_loss=module(
        "pass", "self.last = x.relu(); return x", "def penalty(self): return self.last.sum()"
    ),
    shared_list=module("self.seen = []", "self.seen.append(x.mean(0)); return x"),
)
def test_reported_without_a_fix(case):
    assert_only_reported(case, RULE)


@each(
    buffer_updated_in_place=module("self.register_buffer('n', torch.zeros(1))", "self.n += 1; return x"),
    state_that_only_a_training_method_reads=module(
        "pass", "self.last = x; return x", "def loss(self, x): return self.forward(x) + self.last"
    ),
)
def test_not_reported(case):
    assert not findings(case)
