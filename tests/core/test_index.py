import ast
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest

from codemods.analysis.inference.values import NUMBER, UNKNOWN, Tensor
from codemods.analysis.pytorch.replicas import replica_functions
from tests.helpers import project_of

ROOT = Path(__file__).parents[2]
TORCH = "import torch\nfrom torch import nn\n"


def probed(sources):
    """The project, and the argument of its one call to `probe`."""
    project = project_of(sources)
    (name,) = [node for module in project.modules for node in module.names.get("probe", ())]
    return project, name.parent.args[0]


def values(sources):
    project, node = probed(sources)
    return project.infer(node)


@pytest.mark.parametrize(
    "sources",
    [
        "import torch as th\nprobe(th.nn.DataParallel)",
        "from torch.nn.parallel.data_parallel import DataParallel as DP\nprobe(DP)",
        "import torch.nn.parallel\nwrap = torch.nn.parallel.DataParallel\nprobe(wrap)",
        "from torch.nn import *\nprobe(DataParallel)",
        {
            "p/__init__.py": "from .a import *",
            "p/a.py": TORCH,
            "b.py": "from p import *\nprobe(nn.DataParallel)",
        },
        {"p/a.py": TORCH, "p/q/b.py": "from .. import a\nprobe(a.nn.DataParallel)"},
        {"a.py": "nn = 1", "tools/a.py": TORCH, "tools/b.py": "import a\nprobe(a.nn.DataParallel)"},
        {"src/p/__init__.py": TORCH, "tests/b.py": "from p import nn\nprobe(nn.DataParallel)"},
        {"test.py": TORCH, "b.py": "from test import nn\nprobe(nn.DataParallel)"},
    ],
)
def test_names_resolve_through_every_kind_of_import(sources):
    project, node = probed(sources)
    assert project.names(node) == {"torch.nn.DataParallel"}


def test_a_local_name_hides_an_import():
    assert values(TORCH + "def f(nn):\n  probe(nn.DataParallel)") == {UNKNOWN}


def test_a_package_does_not_shadow_the_standard_library():
    project, node = probed(
        {"p/__init__.py": "", "p/logging.py": "", "p/a.py": "import logging\nprobe(logging.info)"}
    )
    assert project.names(node) == {"logging.info"}


SCALAR, SIZED = Tensor("scalar", on_host=True), Tensor("sized", on_host=True, is_vector=True)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 1\nx = torch.ones(2)\nprobe(x)", {SIZED}),
        ("x = 1\nif c: x = torch.ones(2)\nprobe(x)", {NUMBER, SIZED}),
        ("x = 1\nif c: x = torch.ones(2)\nelse: x = torch.ones(2).sum()\nprobe(x)", {SCALAR, SIZED}),
        ("x = 0\nfor i in c:\n  probe(x)\n  x = x + torch.ones(2).sum()", {NUMBER, SCALAR}),
        ("def f(a, b=1): probe(b)\nf(0, b=torch.ones(2))", {SIZED}),
        ("def f(): return 1, torch.ones(2)\na, b = f()\nprobe(b)", {SIZED}),
        ("def keep(a): return a\nkeep(1)\nprobe(keep(torch.ones(2)))", {SIZED}),
        ("d = {}\nd['k'] = [torch.ones(2)]\nfor k, v in d.items(): probe(v[0])", {SIZED}),
        (
            "class A:\n  def __init__(self, t): self.t = t\nclass B(A): pass\nprobe(B(torch.ones(2)).t)",
            {SIZED},
        ),
        ("probe(100 * unknown.sum().item())", {NUMBER}),
        ("def f(x): return f(x)\nprobe(f(1))", {UNKNOWN}),
    ],
)
def test_what_an_expression_holds(code, expected):
    assert values(TORCH + code) == expected


def test_modules_and_what_forward_reaches_across_files():
    project = project_of(
        {
            "base.py": TORCH + "class Base(nn.Module):\n  def forward(self, x): return self.step(x)",
            "util.py": "def helper(x): return x\ndef unused(x): return x",
            "net.py": """
                from base import Base as Parent
                import util
                class Net(Parent):
                    @property
                    def scale(self): return 1
                    def step(self, x): return util.helper(x) * self.scale
                    def reset(self): util.unused(1)
                class Other:
                    def forward(self): util.unused(1)
                """,
        }
    )
    classes = [node for module in project.modules for node in module.nodes(ast.ClassDef)]
    assert {node.name for node in classes if project.classes.is_module(node)} == {"Base", "Net"}
    assert {node.name for node in project.fact(replica_functions)} == {"forward", "step", "helper", "scale"}


def test_a_package_that_is_put_on_the_path_lends_its_files():
    sources = {
        "train.py": "import sys\nsys.path.append('core')\nfrom network import Net",
        "core/__init__.py": "",
        "core/network.py": "class Net: pass",
    }
    project = project_of(sources)
    assert "core/network.py" in project.imported_by(project.module("train.py"))


def test_a_large_hierarchy_is_not_cut_short_by_the_question_that_needs_it_first():
    layers = "".join(f"class Layer{number}(nn.Module): ...\n" for number in range(2000))
    project = project_of(f"from torch import nn\n{layers}class Last:\n    def get(self): return self.value")
    project.infer(project.modules[0].attributes["value"][0])
    assert len(project.classes.modules) == 2000


def test_lists_that_are_all_poured_into_each_other_do_not_stall_inference():
    names = [f"list{index}" for index in range(16)]
    lines = [f"{name} = [{index}]" for index, name in enumerate(names)]
    lines += [f"{name}.extend({other})" for name, other in permutations(names, 2)]
    assert NUMBER in values("\n".join([*lines, "probe(list0[0])"]))


MIXED = """\
class A: pass
def f(): pass
probe(None or "a" or "b" or A or A() or f or [] or {} or nn.ReLU or nn.ReLU() or torch.ones(1) or unknown)
"""


def test_values_come_in_the_same_order_in_every_run():
    program = f"""from tests.core.test_index import *
print([(type(value).__name__, getattr(value, "text", "")) for value in values(TORCH + {MIXED!r})])"""
    orders = {
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env={"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(orders) == 1
    assert orders.pop().count(b"(") == 12


def test_a_callback_that_wraps_itself_in_partial_is_resolved():
    project, node = probed(
        "from functools import partial\ndef f(): ...\ng = f\nfor it in c: g = partial(g, it)\nprobe(g)"
    )
    assert [function.name for function in project.calls.functions(node)] == ["f"]
