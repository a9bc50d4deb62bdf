"""Wherever the support file goes, every command that worked still works."""

import os
import shutil
import subprocess
import sys

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import as_files, write

# `scalar-index` needs a helper here, and `data-parallel` in WRAPS and SAVES.
USER = "import torch\ndef read(loss): return loss.data[0]\n"
WRAPS = "import torch\ndef wrap(net): return torch.nn.DataParallel(net)\n"
SAVES = "import torch\ndef store(net): torch.save(net, 'net.pt')\n"
MAIN = "if __name__ == '__main__':\n    pass\n"
FIT = "if __name__ == '__main__':\n    if len(__import__('sys').argv) > 1: store(wrap(net))\n"
# Enough of torch for the support file to load, at once.
TORCH = """
import importlib.util, sys

class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda _, it: it})

class Finder:
    def find_spec(name, path=None, target=None):
        if name.startswith("torch."):
            return importlib.util.spec_from_loader(name, Finder, is_package=True)
    def create_module(spec): return None
    def exec_module(module): module.__getattr__ = __getattr__

__getattr__ = lambda name: getattr(Anything("torch", (), {}), name)
sys.meta_path.append(Finder)
__import__("atexit").register(lambda: print(sum(name.endswith("ddp_support") for name in sys.modules)))
"""
SETUP = "from setuptools import find_packages, setup\nsetup(name='lib', packages=find_packages())"
INSTALLED = "installed: python -c 'import lib.nets'"

# The files; the support files; the files that change sys.path; and commands that work before and after.
LAYOUTS = {
    "flat": ({"train.py": USER + MAIN}, [""], [], ["python train.py"]),
    "name taken": ({"train.py": "ddp = 1\n" + USER + MAIN}, [""], [], ["python train.py"]),
    "all names taken": (
        {"train.py": "ddp = ddp_support = _ddp_support = 1\n" + USER + MAIN},
        [""],
        [],
        ["python train.py"],
    ),
    "name taken by a star importer": (
        {"train.py": "ddp = 1\nfrom util import *\nassert ddp == 1", "util.py": USER},
        [""],
        [],
        ["python train.py"],
    ),
    "all in one folder": ({"src/train.py": USER + MAIN}, ["src"], [], ["python src/train.py"]),
    "scripts in folders": (
        {"a/run.py": USER + MAIN, "b/c/run.py": USER + MAIN},
        [""],
        ["a/run.py", "b/c/run.py"],
        ["python a/run.py", "python b/c/run.py", "python -m a.run"],
    ),
    "a script that adds a folder further up": (
        {
            "src/net.py": USER,
            "src/train.py": "import net\n" + MAIN,
            "src/tools/show.py": "import os, sys\n"
            + "sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), '..'))\n"
            + USER
            + MAIN,
        },
        ["src"],
        ["src/tools/show.py"],
        ["python src/train.py", "python src/tools/show.py"],
    ),
    "package that no import can name": (
        {"my-net/__init__.py": "", "my-net/run.py": "import util\n" + MAIN, "my-net/util.py": USER},
        ["my-net"],
        [],
        ["python my-net/run.py"],
    ),
    "imported, and run directly": (
        {"train.py": "import torch, nets.a\n" + MAIN, "nets/a.py": USER + MAIN},
        [""],
        ["nets/a.py"],
        [
            "python train.py",
            "python nets/a.py",
            "python -c 'import sys; n = len(sys.path); import nets.a; assert len(sys.path) == n'",
        ],
    ),
    "folder without __init__.py, with a module of its own name": (
        {
            "train.py": "from model import io, model\nstore, wrap = io.store, model.wrap\n" + FIT,
            "model/model.py": WRAPS,
            "model/io.py": "from model import model\n" + SAVES,
        },
        [""],
        [],
        ["python train.py", "python -c 'import model.io'"],
    ),
    "a module with two names": (
        {
            "src/train.py": "from nets.a import wrap\nfrom saving import store\n" + FIT,
            "src/saving.py": SAVES,
            "src/nets/a.py": WRAPS + USER,
            "examples/show.py": "import sys\nsys.path.append('.')\nimport src.nets.a\n" + MAIN,
        },
        ["src"],
        ["examples/show.py"],
        ["python src/train.py", "python examples/show.py", "python -c 'import src.nets.a'"],
    ),
    "programs that share no code": (
        {
            f"{name}/{file}": text
            for name in "ab"
            for file, text in (("run.py", "import net\n" + MAIN), ("net.py", USER))
        },
        ["a", "b"],
        [],
        ["python a/run.py", "cd b && python -c 'import net'"],
    ),
    "a script's neighbour, and a library from above": (
        {
            "tools/train.py": "import sys\nfrom saving import store\nsys.path.append('.')\n"
            + "from nets.a import wrap\nimport nets.b\n"
            + FIT,
            "tools/export.py": "import saving\n" + MAIN,
            "tools/saving.py": SAVES,
            "nets/a.py": WRAPS,
            "nets/b.py": USER,
        },
        [""],
        ["tools/export.py", "tools/train.py"],
        ["python tools/train.py", "python tools/export.py", "python -c 'import nets.b'"],
    ),
    "a module that sets the path": (
        {
            "main.py": "import _init_paths\nfrom nets import wrap\nfrom saving import store\n" + FIT,
            "_init_paths.py": "import sys\ndef add(it): sys.path.insert(0, it)\nadd(sys.path[0] + '/lib')",
            "lib/nets.py": WRAPS,
            "lib/saving.py": SAVES,
        },
        ["lib"],
        [],
        ["python main.py"],
    ),
    "started with -m": (
        {"README.md": "`python -m runs.train`", "runs/train.py": WRAPS + SAVES + FIT},
        [""],
        ["runs/train.py"],
        ["python -m runs.train", "python runs/train.py"],
    ),
    "relative imports": (
        {
            "lab/__init__.py": "",
            "lab/train.py": "from .nets import wrap\n" + SAVES + FIT,
            "lab/nets.py": WRAPS,
        },
        ["lab"],
        [],
        ["python -m lab.train"],
    ),
    "a library beside an unrelated program": (
        {
            "setup.py": SETUP,
            "lib/__init__.py": "",
            "lib/nets.py": WRAPS + SAVES,
            "examples/train.py": "from lib.nets import store, wrap\n" + FIT,
            "runner/run.py": "import src.a\n" + MAIN,
            "runner/src/__init__.py": "",
            **{f"runner/src/{name}.py": USER for name in "abc"},
        },
        ["lib", "runner"],
        [],
        [INSTALLED, "PYTHONPATH=. python examples/train.py", "python runner/run.py"],
    ),
    "a library that needs a helper only after its script did": (
        {
            "pyproject.toml": "[project]\nname = 'lib'",
            "src/lib/__init__.py": "",
            "src/lib/nets.py": SAVES,
            "train.py": "from lib.nets import store\n" + USER + WRAPS + FIT,
        },
        ["src/lib"],
        [],
        [INSTALLED, "PYTHONPATH=src python train.py"],
    ),
    "a script inside an installed package": (
        {
            "setup.py": SETUP,
            "lib/__init__.py": "",
            "lib/nets.py": WRAPS,
            "lib/example.py": USER + "device = torch.device('cpu')\nprint(device)",
            "lib/train.py": "from lib.nets import wrap\n" + SAVES + FIT,
        },
        ["lib"],
        ["lib/example.py"],
        [INSTALLED, "python lib/example.py", "PYTHONPATH=. python lib/train.py", "python -m lib.train"],
    ),
    "an installed package that needs nothing": (
        {
            "vendor/setup.py": SETUP,
            "vendor/lib/__init__.py": "",
            "vendor/lib/nets.py": "import torch",
            "train.py": "import lib.nets\n" + WRAPS + SAVES + FIT,
        },
        [""],
        [],
        [INSTALLED, "PYTHONPATH=vendor python train.py"],
    ),
    "two packages, of which one loads the other": (
        {
            "setup.py": SETUP,
            "lib/__init__.py": "from base.tools import read",
            "lib/nets.py": USER,
            "lib/more.py": "",
            "base/__init__.py": "",
            "base/tools.py": USER,
        },
        ["base"],
        [],
        ["python -c 'import base.tools'", "python -c 'import lib.nets'"],
    ),
    "the project's folder is a package, and has scripts": (
        {"__init__.py": "from .net import read", "net.py": USER, "train.py": "import net\n" + MAIN},
        [""],
        [],
        ["python train.py", "cd .. && python -c 'import project'"],
    ),
}


def works(command, folder, tmp_path):
    """Returns how many support files it loaded."""
    if command.startswith("installed: "):
        [package] = [path.parent for path in folder.rglob("lib/nets.py")]
        command, folder = command.removeprefix("installed: "), tmp_path / "elsewhere"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(package, folder / "lib")
    program = f'python() {{ PYTHONPATH="$PYTHONPATH:{tmp_path}/site" {sys.executable} -B -S "$@"; }}; '
    command = program.replace('"$PYTHONPATH:', '"${PYTHONPATH:-/none}:') + command
    done = subprocess.run(command, shell=True, cwd=folder, env={}, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return int((done.stdout.split() or [0])[-1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_command_still_works(layout, tmp_path):
    sources, folders, appending, commands = LAYOUTS[layout]
    before, options = as_files(sources), Options(folder_name="project")
    result = engine.rewrite(before, options)
    after = before | result.changes
    assert (result.problems, result.remaining, engine.rewrite(after, options).steps) == ((), (), ())
    assert sorted(os.path.dirname(path) for path in after.keys() - before.keys()) == folders
    added = {
        path: after[path].count(b"sys.path.append") - before[path].count(b"sys.path.append")
        for path in before
    }
    assert {path: count for path, count in added.items() if count} == dict.fromkeys(appending, 1)
    write(tmp_path / "site", {"torch/__init__.py": TORCH})
    for files, loaded in ((before, [0]), (after, [0, 1])):
        folder = write(tmp_path / "project", files)
        assert all(works(command, folder, tmp_path) in loaded for command in commands)


@pytest.mark.parametrize(
    ("path", "packaging", "package"),
    [
        ("pyproject.toml", "[project]\nname = 'another-name'", "lib/__init__.py"),
        ("pyproject.toml", "[tool.poetry]\npackages = [{include = 'lib'}]", "lib/__init__.py"),
        ("pyproject.toml", "[project]\n[tool.setuptools.packages.find]\ninclude = ['lib*']", "lib/more.py"),
        ("setup.cfg", "[options]\npackages =\n    lib", "lib/__init__.py"),
        ("setup.py", "NAMES = ['lib']\nsetup(packages=NAMES)", "lib/__init__.py"),
        ("setup.py", "setup(packages=find_namespace_packages(include=['lib*']))", "lib/more.py"),
        ("setup.py", "setup(packages=[it for it in find_packages() if 'lib' in it])", "lib/__init__.py"),
    ],
)
def test_however_a_package_is_installed_it_is_complete(tmp_path, path, packaging, package):
    sources = {path: packaging, package: "", "lib/nets.py": USER, "run.py": "import a.a, lib.nets\n" + MAIN}
    sources |= {} if "another-name" in packaging else {"a/__init__.py": ""}
    files = as_files(sources | {"a/a.py": USER, "a/b.py": "", "a/c.py": ""})
    write(tmp_path / "site", {"torch/__init__.py": TORCH})
    assert works(
        INSTALLED, write(tmp_path / "project", files | engine.rewrite(files, Options()).changes), tmp_path
    )


def test_a_module_that_scripts_reach_through_links_finds_the_file(tmp_path):
    files = as_files({"a/run.py": "import saving\n" + MAIN, "shared/saving.py": USER})
    write(tmp_path / "site", {"torch/__init__.py": TORCH})
    folder = write(tmp_path / "project", files | engine.rewrite(files, Options()).changes)
    (folder / "a/saving.py").symlink_to("../shared/saving.py")
    assert works("python a/run.py", folder, tmp_path)


def test_a_script_gets_one_change_of_path_however_many_rules_edit_it():
    script = "import os\nos.mkdir('out')\n" + USER + WRAPS + SAVES + FIT
    files = as_files({"runs/train.py": script, "nets.py": USER, "a.py": "import nets"})
    assert engine.rewrite(files, Options()).changes["runs/train.py"].count(b"sys.path.append") == 1


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ({"train.py": USER, "ddp_support.py": "def first_item(a, b): pass"}, "not written by migrate-ddp"),
        ({"train.py": USER, "ddp_support/__init__.py": ""}, "would hide"),
        ({"setup.py": "setup(py_modules=['net'])", "net.py": USER}, "add ddp_support to its `py_modules`"),
        (
            {
                "setup.py": SETUP,
                "é/__init__.py": "",
                "é/ddp_support.py": "# migrate-ddp",
                "other/__init__.py": "import é",
                "other/net.py": f"# coding: ascii\n{USER}",
            },
            "ascii",
        ),
    ],
)
def test_a_support_file_that_cannot_be_used_undoes_the_fix(sources, cause):
    result = engine.rewrite(as_files(sources), Options())
    assert not result.changes
    assert [cause in problem.message for problem in result.problems] == [True]
