from tests.helpers import findings
from tests.rules.replication.programs import each, each_sample_case, program, scale_program

RULE = "tensor-container"
CHECK = "agree(model(x), net(x))\nassert list(net.state_dict()) == ['linear.weight', 'linear.bias']\n"
LISTED = "self.gains = [torch.ones(4), torch.rand(4)]"


def scaled(setup, key="1", more=""):
    return program(f"return x * self.gains[{key}]", CHECK + more, setup)


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@each(
    written_out=scaled(LISTED, more="assert type(net.gains) is list"),
    one_in_a_tuple=scaled("self.gains = (torch.rand(4),)", "0", "assert type(net.gains) is tuple"),
    keys=scaled(
        "self.gains = {'a.b': torch.ones(4), 2: torch.rand(4)}", "2", "assert [*net.gains] == ['a.b', 2]"
    ),
    comprehension=scaled("self.gains = {(n, n): torch.rand(4) for n in range(3)}", "1, 1"),
    one_tensor_twice=scaled("self.gains = [torch.rand(4)] * 2"),
    appended=scaled(
        "gains = 2\nself.gains = []\nfor index in range(gains): self.gains.append(torch.rand(4))"
    ),
    from_a_variable=scaled("made = []\nfor n in range(2): made.append(torch.rand(4))\nself.gains = made"),
)
def test_what_is_built_once_becomes_buffers_and_a_property(two_gpus, case):
    code = two_gpus.fixed(case, RULE)
    assert "@property" in code and "ddp_support" not in code


@each(
    nested=scaled("self.gains = [[torch.rand(4)]]", "0][0"),
    with_other_values=scaled("self.gains = [None, torch.rand(4)]"),
    assigned_from_outside=scaled(LISTED, more="net.gains = net.gains[:1]"),
    changed_from_outside=scaled(LISTED, more="net.gains.pop()\nassert len(net.gains) == 1"),
    shuffled=scaled(LISTED, more="import random\nrandom.shuffle(net.gains)"),
    pickled_whole=scaled(LISTED, more="def keep(): torch.save(net, 'net.pt')"),
)
def test_any_other_is_declared(two_gpus, case):
    assert "Replicated()" in two_gpus.fixed(case, RULE)


def test_a_list_that_is_cast_is_fixed_with_the_same_result(two_gpus):
    case = scale_program(
        "model = nn.Sequential(Net()).half()\nresult = model(x).tolist()",
        gain="[torch.tensor([1.001, 2.003]), torch.ones(2)]",
        forward="sum(x * gain for gain in self.gain) + x * self.gain[0]",
    )
    two_gpus.fixed_with_the_same_result(case)


def test_a_risky_buffer_that_cannot_be_moved_is_unsafe():
    source = scale_program("model = Net().half()", "[torch.ones(2)]", "x * torch.stack(self.gain)")
    assert [finding.fix for finding in findings(source)] == ["unsafe"]


def test_options_of_a_convolution_is_left_alone(two_gpus):
    case = program(
        "return x",
        "agree(nn.DataParallel(globals()['Conv']({'stride': 2}).cuda())(x[:, None]).shape, (6, 1, 2))",
        above="""
        class Conv(nn.Module):
            def __init__(self, options):
                super().__init__()
                self.weight, self.options = nn.Parameter(torch.ones(1, 1, 1)), options
            def forward(self, x): return F.conv1d(x, self.weight, **self.options)
        """,
    )
    two_gpus.left_alone(case)
