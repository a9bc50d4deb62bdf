import pytest

from tests.rules.legacy.running import fixed, is_left_alone

RULE = "iterator-next"


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils.data import DataLoader\nresult = iter(DataLoader([1])).next().item()",
        "def count():\n    yield 1\nnumbers = count()\nresult = numbers.next()",
        "def first(batches):\n    return batches.next()\nresult = first([1].__iter__())",
        """
        class Cycle:
            def __init__(self):
                self.batches = None
            def start(self):
                self.batches = iter([1])
                return self
            def next(self):
                return self.batches.next()
        result = Cycle().start().next()
        """,
    ],
)
def test_it_runs_after_the_fix(source):
    assert fixed(source, RULE, AttributeError) == 1


@pytest.mark.parametrize(
    "source",
    [
        "from progress.bar import Bar\nbar = Bar()\nbar.next()",
        "def first(prefetcher):\n    return prefetcher.next()",
        "class Own:\n    def __iter__(self): return self\n    def next(self): pass\niter(Own()).next()",
        "import tarfile\ntarfile.open('a').next()",
    ],
)
def test_look_alikes(source):
    assert is_left_alone(source, RULE)
