import importlib.util
import pkgutil
import warnings

import pytest

from codemods.rules.legacy.libraries import releases
from codemods.rules.legacy.libraries.entries import by_name
from tests.helpers import findings, project_of, rewritten
from tests.rules.legacy.running import INSTALLED, fixed, installed, is_left_alone

RULE = "removed-name"
FAILING = {
    "attribute": ("import numpy as np\nresult = np.int(2.5), -np.Inf", (2, float("-inf"))),
    "in an expression": ("import numpy\nresult = numpy.NINF ** 2", float("inf")),
    "submodule": ("import collections as c\nresult = isinstance(c.OrderedDict(), c.Mapping)", True),
    "one name of an import": (
        "from collections import (deque,  # kept\n    Iterable, Sized as S)\nresult = issubclass(deque, S)",
        True,
    ),
    "renamed import": ("from numpy import product, NaN\nresult = product([2, 3]), NaN == NaN", (6, False)),
    "builtin": ("def f():\n    from numpy import float, int as i\n    return i(float(2))\nresult = f()", 2),
    "constant": ("from torch._six import string_classes, inf\nresult = isinstance('', string_classes)", True),
    "module": ("import cPickle as p, os\nresult = p.loads(p.dumps(os.sep))", "/"),
    "module as a member": ("from torch._six import container_abcs as c\nresult = c.Set.__name__", "Set"),
    "star import": ("from numpy import *\nresult = product([2, 3])", 6),
    "call": ("import yaml\nresult = yaml.load('a: !!python/tuple [1]')", {"a": (1,)}),
    "imported call": ("from yaml import load\nresult = load(stream='[1]')", [1]),
    "call of what is gone": ("from numpy import asscalar, ones\nresult = asscalar(ones(1) + 1)", 2),
    "method": ("import threading\nworker = threading.Thread()\nresult = worker.isAlive()", False),
    "inside a long try": (
        "import numpy as np\ntry:\n    a = 1\n    b = 2\n    c = 3\n    result = np.int(a)\n"
        "except Exception:\n    raise",
        1,
    ),
    "through another file": (
        {
            "model.py": "from common import *\nresult = np.int(fractions.Fraction(3))",
            "common.py": "import fractions\nimport numpy as np\nstep = fractions.gcd(4, 6)",
        },
        3,
    ),
    "CRLF and tabs": (b"import fractions\r\nif 1:\r\n\tresult = fractions.gcd(4, 6)\r\n", 2),
}
LOOK_ALIKES = [
    "import torch\ny = torch.ones(1).float().int(), torch.float, torch.int",
    "def f(np):\n    return np.int",
    "import numpy as np\nnp.int = int\nx = np.int(1)",
    "import numpy as np\nx = np.int if hasattr(np, 'int') else int",
    "try:\n    from collections.abc import Set\nexcept ImportError:\n    from collections import Set",
    "import sys\nif sys.version_info[0] == 2:\n    import cPickle",
    "import yaml\na = yaml.load(f, yaml.SafeLoader), yaml.load(f, Loader=L), yaml.load(f, **options)",
    "from ruamel.yaml import YAML\nyaml = YAML()\na = yaml.load(f)",
    "from skimage.draw import disk\ndisk((1, 2), 3, shape=(4, 4))",
    {"model.py": "import transforms\nt = transforms.Scale(2)", "transforms.py": "class Scale: pass"},
    {"model.py": "from transformers import AdamW", "transformers/__init__.py": "class AdamW: pass"},
]


@pytest.mark.parametrize(("sources", "expected"), FAILING.values(), ids=FAILING)
def test_it_runs_after_the_fix(sources, expected):
    assert fixed(sources, RULE, (AttributeError, ImportError, NameError, TypeError)) == expected


@pytest.mark.parametrize("sources", LOOK_ALIKES)
def test_look_alikes(sources):
    assert is_left_alone(sources, RULE)


@pytest.mark.parametrize(
    "source",
    [
        "from scipy.misc import imresize",
        "import numpy as np\ndef f(int):\n    return np.int(int)",
        "import fractions\nmath = 1\nfractions.gcd(4, 6)",
        "from numpy import asscalar\nvalues = map(asscalar, [])",
    ],
)
def test_without_a_sure_fix_it_reports(source):
    assert [finding.fix for finding in findings(source, RULE)] == [None]


def test_the_installed_release_decides(tmp_path):
    source = "import numpy as np\nx = np.int, np.bool, np.Inf"
    for release, expected in (("1.23.5", []), ("1.26.4", ["int", "bool"]), ("2.1.0", ["int", "Inf"])):
        found = findings(source, RULE, libraries=installed(tmp_path / release, f"numpy-{release}"))
        assert [finding.message.split("`")[1] for finding in found] == [f"numpy.{it}" for it in expected]


def test_a_name_that_old_releases_lack_is_safe_only_on_a_known_release(tmp_path):
    source, new = "from transformers.modeling_bert import A, B", installed(tmp_path, "transformers-4.30.0")
    assert {finding.fix for finding in findings(source, RULE)} == {"unsafe"}
    after = rewritten(source, RULE, libraries=new)["model.py"]
    assert after == b"from transformers.models.bert.modeling_bert import A, B\n"


def test_another_optimizer_is_unsafe_and_keeps_the_old_defaults():
    source = "from transformers import AdamW, BertModel\nAdamW(weights, lr=1, eps=2, correct_bias=True)"
    assert rewritten(source, "legacy")["model.py"].decode().strip() == source
    assert rewritten(source, "legacy", unsafe_fixes=True)["model.py"].decode().splitlines() == [
        "from transformers import BertModel",
        "from torch.optim import AdamW",
        "AdamW(weights, lr=1, eps=2, weight_decay=0.0)",
    ]


RAISE_WHEN_CALLED = {
    "scipy.interpolate.interp2d",
    *(f"torch.{name}" for name in ("eig", "lstsq", "matrix_rank", "solve", "symeig")),
}


def exists(name):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def test_the_table_fits_the_libraries_that_are_installed():
    project, wrong = project_of("", libraries=INSTALLED), []
    for name, (entry, *_) in by_name(False).items():
        is_here = importlib.util.find_spec(name.partition(".")[0]) or entry.release.startswith("Python")
        if not is_here or "()" in name or not releases.is_reached(project, entry.release):
            continue
        new = (entry.change.new or "").partition("(")[0]
        if new != name and exists(name) and name not in RAISE_WHEN_CALLED:
            wrong.append(f"{name} still exists")
        if "." in new and "{" not in new and not exists(new):
            wrong.append(f"{new} does not exist")
    assert wrong == []


@pytest.mark.parametrize(
    ("names", "left"),
    [
        ("(\n    deque,  # kept\n    Set,\n    Sized,\n)", "(\n    deque,  # kept\n)"),
        ("Set, \\\n    deque, \\\n    Sized", "deque"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_import_keeps_its_layout(names, left, end):
    after = rewritten(f"from collections import {names}\n".replace("\n", end).encode(), RULE)["model.py"]
    expected = f"from collections import {left}\nfrom collections.abc import Set, Sized\n"
    assert after.decode() == expected.replace("\n", end)
