import sys

import pytest

from tests.helpers import findings
from tests.rules.legacy.running import fixed, is_left_alone

RULE = "sample-from-set"
HEAD = "import random\nclasses = {1: 'a', 2: 'b'}\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older releases take a set")
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("result = random.sample(classes.keys(), 2)", [1, 2]),
        ("result = random.Random(0).sample(classes.items(), k=2)", [(1, "a"), (2, "b")]),
        ("def pick(pool):\n    return random.sample(pool, 1)\nresult = pick(set(classes) - {1})", [2]),
        ("from random import sample\npool = {it for it in classes}\nresult = sample(pool, 2)", [1, 2]),
    ],
)
def test_it_runs_after_the_fix(code, expected):
    assert sorted(fixed(HEAD + code, RULE, TypeError)) == expected


@pytest.mark.parametrize(
    "code",
    [
        "random.sample(sorted(classes.keys()), 1), random.sample(range(3), 1)",
        "pool = set(classes)\npool = list(pool)\nrandom.sample(pool, 1)",
        "class Store:\n    def keys(self): return [1]\nrandom.sample(Store().keys(), 1)",
        "table.sample(classes.keys())",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


def test_an_old_python_needs_nothing(tmp_path):
    source = HEAD + "random.sample(classes.keys(), 1)"
    assert not findings(source, RULE, libraries=(tmp_path / "python3.10" / "site-packages",))
