from tests.rules.replication.programs import each_sample_case

RULE = "scattered-parameters"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)
