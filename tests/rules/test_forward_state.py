from tests.rules.programs import each, program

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
    two_gpus.mended(case, RULE, "unsafe")


def test_a_buffer_that_grows_is_reported(two_gpus):
    two_gpus.reported(running("self.mean = torch.cat([self.mean, x[0]])\nreturn x"), RULE)


def test_a_buffer_that_is_updated_in_place_is_left_alone(two_gpus):
    two_gpus.healthy(running("self.mean.mul_(0.9).add_(x.mean(0))\nreturn x"))
