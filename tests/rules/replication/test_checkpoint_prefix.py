from tests.helpers import findings
from tests.rules.replication.programs import WRAPPED, each, each_sample_case, program

RULE = "checkpoint-prefix"
BUILD = """
def build(gpus):
    built = Net().cuda()
    return nn.DataParallel(built) if gpus > 1 else built
trained, resumed = build(2), build({})
torch.save(trained.state_dict(), "last.pt")
"""


def resumed(load, gpus=1):
    return program(
        "return self.linear(x)", f"{BUILD.format(gpus)}{load}\nagree(resumed(x), trained(x))", wrap="net"
    )


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


def test_a_strict_load_gets_a_safe_fix(two_gpus):
    two_gpus.fixed(resumed("resumed.load_state_dict(torch.load('last.pt'))"), RULE)


@each(
    lenient=resumed("resumed.load_state_dict(torch.load('last.pt'), strict=False)"),
    keys_are_looked_at_first=resumed(
        "state = torch.load('last.pt')\nassert 'linear.bias' in state\nresumed.load_state_dict(state, False)"
    ),
    copied=resumed(
        "own = resumed.state_dict()\nfor k, v in torch.load('last.pt').items():\n"
        "    if k in own.keys(): own[k].copy_(v)"
    ),
    filtered=resumed(
        "own, state = resumed.state_dict(), torch.load('last.pt')\n"
        "own.update({k: v for k, v in state.items() if k in own})\nresumed.load_state_dict(own)"
    ),
)
def test_a_lenient_load_gets_an_unsafe_fix(two_gpus, case):
    two_gpus.fixed(case, RULE, "unsafe")


@each(
    built_alike=resumed("resumed.load_state_dict(torch.load('last.pt'))", gpus=2),
    renamed_by_hand=resumed(
        "resumed.load_state_dict({k[7:]: v for k, v in torch.load('last.pt').items()}, False)"
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)


@each(
    same_model="torch.save(model.state_dict(), 'a.pt')\nmodel.load_state_dict(torch.load('a.pt'))",
    keys_renamed_by_hand=(
        "torch.save(model.state_dict(), 'a.pt')\nstate = {k[7:]: v for k, v in torch.load('a.pt').items()}\n"
        "nn.Sequential().load_state_dict(state)"
    ),
)
def test_not_reported(case):
    assert not findings((WRAPPED + case).encode(), "replication")
