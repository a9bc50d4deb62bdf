"""One branch with a class for each thing that a probe can find, since torch takes seconds to start."""

from tests.app.helpers import report_of, with_branch

BEFORE = """
import os, torch
from torch import nn

os.environ["CUDA_VISIBLE_DEVICES"] = "0"

class Mended(nn.Module):
    def __init__(self, width, opt):
        super().__init__()
        self.layer = nn.Linear(width, opt.out_features)
        self.table = {"first": self.layer}
    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.table["first"](x), labels)  # 1

class Unforeseen(nn.Module):
    def __init__(self):
        super().__init__()
        self.harmless, self.scales = [torch.ones(2)], {"all": [torch.ones(1).cuda()]}
    def forward(self, x):
        return x * self.scales["all"][0] * len(self.harmless)  # 2

class OtherOutput(nn.Module):
    def forward(self, x):
        return x + 1  # 3

class OtherKeys(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.ones(3)  # 4
    def forward(self, x):
        return x

class Broken(nn.Module):
    def forward(self, x):
        return x + torch.ones(1, device=x.device)  # 5

class Abstract(nn.Module):
    def activate(self, x):
        return torch.relu(x)  # 6

class Concrete(Abstract):
    def __init__(self, mode):
        super().__init__()
        assert mode == "from the call below"
    def forward(self, x):
        return self.activate(x)

class Unreached(nn.Module):
    def forward(self, x):
        return x
    def export(self):
        return 1  # 7

class NeedsAFile(nn.Module):
    def __init__(self):
        super().__init__()
        open("absent")  # 8

class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.DataParallel(nn.Linear(5, 2))
    def forward(self, x):
        return self.net(x)  # 9

class Gathering(nn.Module):
    def forward(self, x):
        return x  # 0

class Unfilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(32, 32))
    def forward(self, x):
        return x @ self.weight  # a

class NaNOnAReplica(nn.Module):
    def forward(self, x):
        return x  # b

class NeverFinite(nn.Module):
    def forward(self, x):
        return x / 0  # c

class Opaque(nn.Module):
    def forward(self, x):
        return object()  # d

class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 2)]
    def forward(self, x):
        return self.layers[0](x.cpu()) + 1  # e

class Untouched(nn.Module):
    pass

for epoch in range(1):
    Concrete("from the call below")
    raise SystemExit("training must not start")
"""
EDITS = {
    'self.table["first"](x), labels)  # 1': "self.layer(x), labels)",
    "  # 2": " * 1",
    "1  # 3": "1.01",
    "self.mask = torch.ones(3)  # 4": "self.register_buffer('mask', torch.ones(3))",
    "x.device)  # 5": "'cuda:0')",
    "torch.relu(x)  # 6": "x.relu()",
    "1  # 7": "2",
    '"absent")  # 8': '"absent", "rb")',
    "  # a": " * 1.0001 ** 0",
    "  # 9": " + 0",
    "  # b": " * (1 if x.device.index == 0 else float('nan'))",
    "  # c": " + 0",
    "object()  # d": "Exception()",
    "1  # e": "2",
    "x  # 0": "x * torch.distributed.get_world_size()",
}
EXPECTED = {
    "Mended": ("passed", "failed", "passed", "Mended.table['first'].weight is on cuda:0"),
    "Unforeseen": ("failed", "failed", "failed", "Unforeseen.scales['all'][0] is on cuda:0"),
    "OtherOutput": ("failed", "passed", "passed", "output 0 has changed"),
    "OtherKeys": ("failed", "passed", "passed", "checkpoint keys gain mask"),
    "Broken": ("failed", "passed", "failed", "worked on a replica before"),
    "Abstract": ("passed", "passed", "passed", "a call in the project"),
    "Unreached": ("partly verified", "passed", "passed", "did not reach line"),
    "NeedsAFile": ("not verified", "not run", "not run", "FileNotFoundError"),
    "Unfilled": ("passed", "passed", "passed", "same outputs"),
    "Holder": ("passed", "passed", "passed", "DataParallel that it holds"),
    "Gathering": ("not verified", "passed", "failed", "needs several ranks"),
    "NaNOnAReplica": ("failed", "passed", "failed", "output 0 differs between a replica and one device"),
    "NeverFinite": ("partly verified", "passed", "passed", "not finite"),
    "Opaque": ("partly verified", "passed", "passed", "returns no tensor"),
    "Unregistered": ("failed", "passed", "passed", "output 0 has changed"),  # its unsafe fix was not applied
}


def test_each_changed_class_gets_its_verdict(project):
    after = BEFORE
    for old, new in EDITS.items():
        after = after.replace(old, new)
    status, report = report_of("verify", with_branch(project, {"train.py": BEFORE}, {"train.py": after}))
    probes = {probe["name"]: probe for probe in report["verification"]["probes"]}
    assert {name: (it["verdict"], it["before"], it["after"]) for name, it in probes.items()} == {
        name: expected[:3] for name, expected in EXPECTED.items()
    }
    for name, expected in EXPECTED.items():
        assert expected[3] in probes[name]["summary"]
    assert (status, report["verdict"]) == (1, "failed")
