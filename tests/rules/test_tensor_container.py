"""Which fix a container gets. The samples hold more ways to fill and read one."""

from tests.rules.programs import each, program

RULE = "tensor-container"
CHECK = "agree(model(x), net(x))\nassert list(net.state_dict()) == ['linear.weight', 'linear.bias']\n"
LISTED = "self.gains = [torch.ones(4), torch.rand(4)]"


def scaled(setup, key="1", more=""):
    return program(f"return x * self.gains[{key}]", CHECK + more, setup)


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
    code = two_gpus.mended(case, RULE)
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
    assert "Replicated()" in two_gpus.mended(case, RULE)
