from tests.helpers import rewritten
from tests.rules.replication.programs import (
    assert_only_reported,
    assert_unsafe_fix_adds_parameters,
    each,
    module,
    program,
)

RULE = "trainable-tensor"


@each(
    trainable_list=module(
        "self.alphas = [torch.randn(4, requires_grad=True)]", "return x * self.alphas[0].softmax(0)"
    ),
    gradients_switched_on_later=module(
        "self.alpha = torch.randn(4); self.alpha.requires_grad = True", "return x * self.alpha"
    ),
    gradients_switched_on_in_a_loop=module(
        "self.alphas = [torch.randn(4)]; for a in self.alphas: a.requires_grad_()",
        "return x * self.alphas[0]",
    ),
)
def test_reported_without_a_fix(case):
    assert_only_reported(case, RULE)


def test_moved_parameter_is_registered_by_an_unsafe_fix():
    case = module("self.gain = nn.Parameter(torch.ones(4)).to('cuda')", "return x * self.gain")
    assert_unsafe_fix_adds_parameters(case, RULE)


def test_parameter_made_float_is_left_alone(two_gpus):
    case = program("return x * self.gain", setup="self.gain = nn.Parameter(torch.ones(4)).float()")
    two_gpus.left_alone(case)


def test_the_move_keeps_its_spelling():
    source = module('self.gain = nn.Parameter(torch.ones(4)).to(device="cuda")', "return x * self.gain")
    assert (
        b'nn.Parameter(torch.ones(4).to(device="cuda"))' in rewritten(source, unsafe_fixes=True)["model.py"]
    )
