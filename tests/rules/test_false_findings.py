"""Patterns from public repositories that work on several GPUs, and only look like faults."""

from tests.rules.programs import each, program


@each(
    parameter_made_float=program(
        "return x * self.gain", setup="self.gain = nn.Parameter(torch.ones(4)).float()"
    ),
    module_from_a_builder_that_returns_more=program(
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
    ),
    options_of_a_convolution=program(
        "return x",
        "agree(nn.DataParallel(globals()['Conv']({'stride': 2}).cuda())(x[:, None]).shape, (6, 1, 2))",
        above="""
        class Conv(nn.Module):
            def __init__(self, options):
                super().__init__()
                self.weight, self.options = nn.Parameter(torch.ones(1, 1, 1)), options
            def forward(self, x): return F.conv1d(x, self.weight, **self.options)
        """,
    ),
    table_that_is_also_a_parameter=program(
        "return x + table().to(x.device) + self.table",
        setup="self.table = nn.Parameter(table())",
        above="def table(): return torch.ones(4)",
    ),
    window_that_is_remade_for_another_type=program(
        """
        if self.window.data.type() == x.data.type():
            window = self.window
        else:
            window = self.window = torch.ones(4).type_as(x)
        return x * window
        """,
        setup="self.window = torch.ones(4)",
    ),
    recursion_over_a_list_of_children=program(
        "return x",
        """
        def visit(layer):
            for name, child in list(layer.named_children()):
                if isinstance(child, nn.Linear): child.seen = True
                visit(child)
        visit(model)
        assert net.linear.seen
        """,
    ),
    unwrapped_after_either_wrap=program(
        "return x",
        """
        def wrapped(inner, ranks):
            if ranks: inner = nn.parallel.DistributedDataParallel(inner)
            elif torch.cuda.device_count() > 1: inner = nn.DataParallel(inner)
            return inner
        def bare(outer): return outer.module if hasattr(outer, "module") else outer
        class Trainer:
            def __init__(self):
                self.model = net
                self.model = wrapped(self.model, 0)
            def restart(self): self.model = wrapped(self.model, 0)
            def layer(self): return bare(self.model).linear
        Trainer().layer()
        """,
        wrap="net",
    ),
)
def test_left_alone(two_gpus, case):
    two_gpus.healthy(case)
