from tests.helpers import findings
from tests.rules.replication.programs import each, each_sample_case, module, scale_program

RULE = "fixed-device"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


def test_scripted_with_a_stored_device_is_fixed_with_the_same_result(two_gpus):
    case = scale_program(
        "model = Net()\nresult = torch.jit.script(model)(x).tolist()",
        gain="torch.device('cuda:0' if torch.cuda.device_count() > 8 else 'cpu')",
        forward="x * torch.ones(2).to(self.gain)",
    )
    two_gpus.fixed_with_the_same_result(case)


@each(
    model_parallel=module("pass", "return x.to('cuda:0').relu().to('cuda:1')"),
    the_device_of_another_librarys_result=module(
        "pass", "import einops; rows = einops.rearrange(x, 'a b -> b a'); return x.cpu().to(rows.device)"
    ),
    a_dtype_in_an_unknown_setting=module("self.precision = load()", "return x.to(self.precision) + x"),
)
def test_not_reported(case):
    assert not findings(case)
