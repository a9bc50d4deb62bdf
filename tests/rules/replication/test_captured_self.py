from tests.rules.replication.programs import assert_only_reported, each_sample_case, module, with_imports

RULE = "captured-self"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


def test_forward_replaced_on_some_instances_is_fixed_with_the_same_result(two_gpus):
    case = with_imports(
        """
        class Dense(nn.Linear):
            def __init__(self, rounds):
                super().__init__(2, 2)
                if rounds:
                    self.forward = self.rounded

            def rounded(self, x):
                return x @ self.weight.round()

        model = nn.Sequential(Dense(True), Dense(False))
        result = model(torch.ones(4, 2)).tolist()
        """
    )
    two_gpus.fixed_with_the_same_result(case)


def test_forward_replaced_on_some_instances_is_reported_without_a_fix():
    case = module(
        "self.linear = nn.Linear(4, 4); self.forward = self.residual",
        "return self.linear(x)",
        "def residual(self, x): return x + self.linear(x)",
    )
    assert_only_reported(case, RULE)
