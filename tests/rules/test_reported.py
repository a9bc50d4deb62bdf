"""Faults whose fix changes results, or that have none: they are reported, and left alone by default."""

from textwrap import indent

import pytest

from tests.helpers import as_files, findings, rewritten


def module(setup, forward, rest=""):
    def body(lines):
        return indent(lines.replace("; ", "\n"), " " * 8)

    return (
        "import torch\nfrom torch import nn\n\nclass Model(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{body(setup)}\n\n"
        f"    def forward(self, x):\n{body(forward)}\n\n{indent(rest, '    ')}\n"
    ).encode()


CASES = {
    "trainable list": (
        module("self.alphas = [torch.randn(4, requires_grad=True)]", "return x * self.alphas[0].softmax(0)"),
        ("trainable-tensor", None),
    ),
    "gradients switched on later": (
        module("self.alpha = torch.randn(4); self.alpha.requires_grad = True", "return x * self.alpha"),
        ("trainable-tensor", None),
    ),
    "gradients switched on in a loop": (
        module(
            "self.alphas = [torch.randn(4)]; for a in self.alphas: a.requires_grad_()",
            "return x * self.alphas[0]",
        ),
        ("trainable-tensor", None),
    ),
    "moved parameter": (
        module("self.gain = nn.Parameter(torch.ones(4)).to('cuda')", "return x * self.gain"),
        ("trainable-tensor", "unsafe"),
    ),
    "unregistered list": (
        module("self.layers = []; self.layers.append(nn.Linear(4, 4))", "return self.layers[0](x)"),
        ("unregistered-layer", "unsafe"),
    ),
    "unregistered, from a factory that also makes a registered layer": (
        module(
            "self.stem = self.block(); self.rest = [self.block() for _ in range(2)]",
            "return self.rest[0](self.stem(x))",
            "def block(self): return nn.Linear(4, 4)",
        ),
        ("unregistered-layer", "unsafe"),
    ),
    "unregistered dict": (
        module("self.layers = {'a': nn.Linear(4, 4)}", "return self.layers['a'](x)"),
        ("unregistered-layer", "unsafe"),
    ),
    "unregistered parameters": (
        module("self.gains = [nn.Parameter(torch.ones(4)) for _ in range(2)]", "return x * self.gains[0]"),
        ("unregistered-layer", "unsafe"),
    ),
    "unregistered under keys that ModuleDict rejects": (
        module("self.layers = {}; self.layers[0, 1] = nn.Linear(4, 4)", "return self.layers[0, 1](x)"),
        ("unregistered-layer", None),
    ),
    "hidden on purpose": (
        module("self.teacher = [nn.Linear(4, 4)]", "return self.teacher[0](x)"),
        ("unregistered-layer", None),
    ),
    "read by NumPy too, and changed in place": (
        module(
            "self.total = torch.ones(4)",
            "self.total.add_(x.sum(0)); return x",
            "def export(self): return self.total.numpy()",
        ),
        ("tensor-attribute", None),
    ),
    "a global that is changed in place": (
        module("pass", "self.total.data.add_(x.sum(0)); return x", "total = torch.zeros(4)"),
        ("cpu-tensor", None),
    ),
    "lengths that must stay on the CPU": (
        module(
            "pass",
            "n = torch.ones(len(x)); return nn.utils.rnn.pack_padded_sequence(x, n), x[:, 0, 0] / n",
        ),
        ("cpu-tensor", None),
    ),
    "forward replaced on some instances": (
        module(
            "self.linear = nn.Linear(4, 4); self.forward = self.residual",
            "return self.linear(x)",
            "def residual(self, x): return x + self.linear(x)",
        ),
        ("captured-self", None),
    ),
    "frozen in forward": (
        module(
            "self.linear = nn.Linear(4, 4)", "for p in self.parameters(): p.requires_grad = False; return x"
        ),
        ("replica-parameters", None),
    ),
    "private dict of parameters": (
        module("self.linear = nn.Linear(4, 4)", "return x @ self.linear._parameters['weight']"),
        ("replica-parameters", None),
    ),
    "counter": (module("self.steps = 0", "self.steps += 1; return x / self.steps"), ("forward-state", None)),
    "activations for a later loss": (
        module("pass", "self.last = x.relu(); return x", "def penalty(self): return self.last.sum()"),
        ("forward-state", None),
    ),
    "shared list": (
        module("self.seen = []", "self.seen.append(x.mean(0)); return x"),
        ("forward-state", None),
    ),
}


@pytest.mark.parametrize(("source", "expected"), CASES.values(), ids=CASES)
def test_reported_and_left_alone(source, expected):
    assert [(finding.rule, finding.fix) for finding in findings(source)] == [expected]
    assert rewritten(source) == as_files(source)


@pytest.mark.parametrize("case", [name for name, (_, (_, fix)) in CASES.items() if fix == "unsafe"])
def test_unsafe_fixes_register_the_weights(case):
    source = CASES[case][0].replace(b"'cuda'", b"'meta'")

    def parameters(code):
        scope = {}
        exec(code, scope)
        return list(scope["Model"]().parameters())

    assert len(parameters(rewritten(source, unsafe_fixes=True)["model.py"])) > len(parameters(source))


LOOK_ALIKES = {
    "buffer updated in place": module("self.register_buffer('n', torch.zeros(1))", "self.n += 1; return x"),
    "cache by device": module("self.masks = {}", "self.masks[x.device] = x.new_ones(4); return x"),
    "model parallel": module("pass", "return x.to('cuda:0').relu().to('cuda:1')"),
    "the device of another library's result": module(
        "pass", "import einops; rows = einops.rearrange(x, 'a b -> b a'); return x.cpu().to(rows.device)"
    ),
    "a dtype in an unknown setting": module("self.precision = load()", "return x.to(self.precision) + x"),
    "state that only a training method reads": module(
        "pass", "self.last = x; return x", "def loss(self, x): return self.forward(x) + self.last"
    ),
}


@pytest.mark.parametrize("source", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes(source):
    assert not findings(source)


def test_a_tensor_that_meets_one_on_the_cpu_first_is_not_moved():
    source = module("pass", "sizes = x.cpu() * torch.ones(4); return x + sizes")
    assert [(finding.rule, finding.fix) for finding in findings(source)] == [("cpu-tensor", None)]
