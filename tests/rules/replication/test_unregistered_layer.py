from tests.rules.replication.programs import (
    assert_only_reported,
    assert_unsafe_fix_adds_parameters,
    each,
    module,
    program,
)

RULE = "unregistered-layer"


@each(
    a_list=module("self.layers = []; self.layers.append(nn.Linear(4, 4))", "return self.layers[0](x)"),
    from_a_factory_that_also_makes_a_registered_layer=module(
        "self.stem = self.block(); self.rest = [self.block() for _ in range(2)]",
        "return self.rest[0](self.stem(x))",
        "def block(self): return nn.Linear(4, 4)",
    ),
    a_dict=module("self.layers = {'a': nn.Linear(4, 4)}", "return self.layers['a'](x)"),
    parameters=module(
        "self.gains = [nn.Parameter(torch.ones(4)) for _ in range(2)]", "return x * self.gains[0]"
    ),
)
def test_registered_by_an_unsafe_fix(case):
    assert_unsafe_fix_adds_parameters(case, RULE)


@each(
    under_keys_that_moduledict_rejects=module(
        "self.layers = {}; self.layers[0, 1] = nn.Linear(4, 4)", "return self.layers[0, 1](x)"
    ),
    named_like_a_method=module("self.modules = [nn.Linear(4, 4), nn.Tanh()]", "return self.modules[0](x)"),
    key_named_like_a_method=module(
        "self.heads = {'train': nn.Linear(4, 4)}", "return self.heads['train'](x)"
    ),
    read_with_get=module("self.heads = {'a': nn.Linear(4, 4)}", "return self.heads.get('a')(x)"),
    hidden_on_purpose=module("self.teacher = [nn.Linear(4, 4)]", "return self.teacher[0](x)"),
)
def test_reported_without_a_fix(case):
    assert_only_reported(case, RULE)


def test_module_from_a_builder_that_returns_more_is_left_alone(two_gpus):
    case = program(
        "return self.outer(x)",
        setup="self.outer = Outer(build()[0])",
        above="""
        def build(): return nn.Linear(4, 4), 4
        class Outer(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def forward(self, x): return self.inner(x)
        def outdated(): return Outer(build())
        """,
    )
    two_gpus.left_alone(case)
