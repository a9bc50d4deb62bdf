import sys
from types import SimpleNamespace

import pytest

from tests.helpers import findings
from tests.rules.legacy.running import fixed, installed, is_left_alone

RULE = "cifar-attribute"
HEAD = "from torch.utils.data import DataLoader\nfrom torchvision import datasets\n"


class Cifar:
    def __init__(self, root):
        self.data, self.targets = ["image"], [7]


@pytest.mark.parametrize(
    "code",
    [
        "data = datasets.CIFAR100('data')\nresult = data.test_data[0], data.test_labels[0]",
        "class Indexed(datasets.CIFAR10):\n"
        "    def first(self): return self.train_data[0], self.train_labels[0]\n"
        "class Trainer:\n"
        "    def __init__(self): self.train_data = Indexed('data')\n"
        "result = Trainer().train_data.first()",
        "def labels(loader): return loader.dataset.train_labels\n"
        "result = 'image', labels(DataLoader(datasets.CIFAR10('data')))[0]",
        "data = datasets.CIFAR10('data')\n"
        "result = 'image', (data.imgs if hasattr(data, 'imgs') else data.train_labels)[0]",
    ],
)
def test_it_runs_after_the_fix(monkeypatch, code):
    torchvision = SimpleNamespace(datasets=SimpleNamespace(CIFAR10=Cifar, CIFAR100=Cifar))
    monkeypatch.setitem(sys.modules, "torchvision", torchvision)
    assert fixed(HEAD + code, RULE, AttributeError) == ("image", 7)


@pytest.mark.parametrize(
    "code",
    [
        "datasets.MNIST('data').train_labels",
        "datasets.CIFAR10(args.train_data)",
        "data = datasets.CIFAR10('data')\ndata.train_labels = noisy\nprint(data.train_labels)",
        "class Own(datasets.CIFAR10):\n    @property\n    def train_data(self): return self.data[:9]\n"
        "Own('data').train_data, loader.dataset.train_data",
        "class Own:\n    def __init__(self): self.train_labels = []\n"
        "datasets.CIFAR10('data'), loader.dataset.train_labels",
        "data = datasets.CIFAR10('data')\ndata.targets if hasattr(data, 'targets') else data.train_labels",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


def test_an_old_torchvision_needs_nothing(tmp_path):
    source = HEAD + "datasets.CIFAR10('data').train_data"
    assert findings(source, RULE)
    assert not findings(source, RULE, libraries=installed(tmp_path, "torchvision-0.2.1"))
