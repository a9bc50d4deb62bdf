from tests.rules.replication.programs import assert_only_reported, each, each_sample_case, module

RULE = "replica-parameters"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@each(
    frozen_in_forward=module(
        "self.linear = nn.Linear(4, 4)", "for p in self.parameters(): p.requires_grad = False; return x"
    ),
    private_dict_of_parameters=module(
        "self.linear = nn.Linear(4, 4)", "return x @ self.linear._parameters['weight']"
    ),
)
def test_reported_without_a_fix(case):
    assert_only_reported(case, RULE)
