import pytest

from tests.helpers import findings, rewritten
from tests.rules.replication.programs import (
    assert_only_reported,
    each,
    each_sample_case,
    module,
    program,
    scale_program,
    with_imports,
)

RULE = "tensor-attribute"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@each(
    cast_to_half=scale_program("model = Net().half()\nresult = model(x).tolist()"),
    cast_through_a_registry=scale_program(
        "model = globals()['Net']()\nmodel.bfloat16()\nresult = model(x).tolist()"
    ),
    complex=scale_program(
        "model = Net().to('cpu', torch.float32)\nresult = model(x).tolist()",
        gain="torch.polar(torch.ones(2), torch.ones(2))",
    ),
    moving_average=scale_program(
        "model, average = Net(), Net()\n"
        "for old, new in zip(average.buffers(), model.buffers()):\n    old.lerp_(new, 0.5)\n"
        "result = average(x).tolist()",
        gain="torch.rand(2)",
    ),
    scripted=scale_program(
        "model = Net()\nscripted = torch.jit.script(model)\n"
        "result = scripted(x).tolist(), list(scripted.state_dict())"
    ),
    looked_up_on_the_cpu=scale_program(
        "model = Net().cuda()\nresult = model(torch.tensor([1, 0])).tolist()\n"
        "batch = torch.tensor([1, 0]).cuda()",
        forward="self.gain.gather(0, x.long()).cuda()",
    ),
    only_returned=scale_program(
        "model = Net().cuda()\nresult = model(x.cuda())[1].numpy().tolist()", forward="x, self.gain"
    ),
    read_by_numpy=scale_program("model = Scale().cuda()\nresult = model.gain.numpy().tolist()"),
    set_to_a_number_from_outside=scale_program(
        "model, other = Net(), Net()\nfor layer in eval('other.parts'):\n    layer.gain = 0.5\n"
        "result = other(x).tolist()"
    ),
)
def test_fixed_with_the_same_result_on_one_gpu(two_gpus, case):
    two_gpus.fixed_with_the_same_result(case)


@pytest.mark.parametrize(
    "use",
    [
        "model = Net().double()",
        "model = Net().to('cuda')",
        "model = Net()(x.half())",
        "other = nn.Linear(2, 2).half()",
        "for buffer in Net().buffers():\n    print(buffer.shape)",
    ],
)
def test_other_uses_leave_the_buffer(use):
    assert b"register_buffer" in rewritten(scale_program(use))["model.py"]


@pytest.mark.parametrize(
    ("gain", "forward"),
    [
        ("torch.ones(2)", "self.gain.view(1, -1).add_(x)"),
        ("torch.ones(2)", "torch.add(x, 1, out=self.gain)"),
        ("torch.ones(2)", "x * nn.init.normal_(self.gain)"),
        ("torch.ones(2)", "nn.functional.batch_norm(x, self.gain, self.gain, training=True)"),
        ("torch.ones(2)", "accumulate(self.gain, x)"),
    ],
)
def test_a_risky_buffer_that_cannot_be_moved_is_unsafe(gain, forward):
    source = scale_program("model = Net().half()\ndef accumulate(total, x):\n    total += x", gain, forward)
    assert [finding.fix for finding in findings(source)] == ["unsafe"]


def test_a_buffer_of_the_base_class_is_left():
    source = """
        class Weighted(nn.{}):
            def __init__(self):
                super().__init__()
                self.weight = torch.ones(2)

            def forward(self, x, y):
                return super().forward(x * self.weight, y)
        """
    assert not findings(with_imports(source.format("CrossEntropyLoss")))
    assert findings(with_imports(source.format("MSELoss")))


@pytest.mark.parametrize(
    ("loop", "safety"),
    [("k in (0.5, 2.0)", "unsafe"), ("k in range(2)", "safe"), ("k, _ in enumerate([0.5])", "safe")],
)
def test_a_name_with_a_dot_is_no_buffer_name(loop, safety):
    source = f"""
        class Bank(nn.Module):
            def __init__(self):
                super().__init__()
                for {loop}:
                    setattr(self, f"gain_{{k}}", torch.ones(2))

            def forward(self, x, k):
                return x * getattr(self, f"gain_{{k}}")
        """
    assert [finding.fix for finding in findings(with_imports(source))] == [safety]


def test_read_by_numpy_too_and_changed_in_place_is_reported_without_a_fix():
    case = module(
        "self.total = torch.ones(4)",
        "self.total.add_(x.sum(0)); return x",
        "def export(self): return self.total.numpy()",
    )
    assert_only_reported(case, RULE)


def test_window_that_is_remade_for_another_type_is_left_alone(two_gpus):
    case = program(
        """
        if self.window.data.type() == x.data.type():
            window = self.window
        else:
            window = self.window = torch.ones(4).type_as(x)
        return x * window
        """,
        setup="self.window = torch.ones(4)",
    )
    two_gpus.left_alone(case)
