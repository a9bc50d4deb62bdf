"""Tests see the revision under test and the user's data, and cannot change the checkout."""

import subprocess
import sys
import sysconfig
from dataclasses import replace

import pytest

from migrate_ddp import interpreter
from migrate_ddp.verify import machine, tests
from tests.app.helpers import (
    TWO_DEVICES,
    commit,
    effects,
    git,
    reasons,
    report_of,
    snapshot,
    with_branch,
    write,
)

SUITE = {"tests/conftest.py": TWO_DEVICES, "tests/test_it.py": "def test_new():\n from pkg.core import NEW"}
FINDER = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return spec_from_file_location(name, {!r}) if name == "pkg" else None

sys.meta_path.append(Finder)
"""
# Stands in for a build of torch on a machine with four GPUs.
TORCH_WITH_GPUS = {
    "torch/version.py": "__version__, cuda = '2.13.0', '12.8'",
    "torch/__init__.py": "from . import cuda",
    "torch/cuda.py": """
        import os
        used = set()
        is_available = is_initialized = lambda: True
        device_count = lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        memory_stats = lambda index: {"allocation.all.allocated": int(index in used)}
    """,
}


@pytest.fixture
def packages(project):
    """The site-packages of an environment inside the checkout, which borrows pytest and torch from ours."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    [folder] = project.glob(".venv/lib/*/site-packages")
    write(project, {".gitignore": ".venv\n"})
    return write(folder, {"borrowed.pth": sysconfig.get_path("purelib")})


def verify(project, place):
    base = {**SUITE, f"{place}/__init__.py": "", f"{place}/core.py": ""}
    with_branch(
        project, base, {f"{place}/core.py": "from pkg.added import NEW", f"{place}/added.py": "NEW = 1"}
    )
    return report_of("verify", project, "--python", project / ".venv")[1]


@pytest.mark.parametrize("install", ["pth", "finder", "src, not installed", "src, installed as a copy"])
def test_the_revision_under_test_is_imported(project, packages, install):
    place = {"pth": "python/pkg", "finder": "lib"}.get(install, "src/pkg")
    if install == "pth":
        write(packages, {"editable.pth": str(project / "python")})
    elif install == "finder":
        write(
            packages,
            {"editable.pth": "import finder", "finder.py": FINDER.format(f"{project}/lib/__init__.py")},
        )
    elif install.endswith("copy"):
        write(packages, {"pkg/__init__.py": "", "pkg/core.py": ""})
    report = verify(project, place)
    assert (report["verdict"], effects(report)) == ("passed", {"test_new": "fixed"})
    assert not list((project / place).rglob("__pycache__"))


def test_a_run_of_some_other_copy_is_no_pass(project, packages):
    write(packages, {"pkg/__init__.py": "", "pkg/core.py": "NEW = 0"})
    report = verify(project, "python/pkg")
    assert report["verdict"] == "not verified"
    assert "instead of the branch's python/pkg/core.py" in reasons(report)


@pytest.mark.parametrize(("used", "verdict"), [("{0, 1}", "passed"), ("{0}", "not verified")])
def test_real_gpus_are_used_when_there_are_enough(project, packages, monkeypatch, used, verdict):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    write(packages, TORCH_WITH_GPUS)
    suite = f"""
        import lib, os, torch
        def test_it():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"
            torch.cuda.used = {used}
    """
    with_branch(project, {"lib.py": "", "test_it.py": suite}, {"lib.py": "a = 1"})
    _, report = report_of("verify", project, "--python", project / ".venv")
    assert (report["verdict"], report["verification"]["machine"]["kind"]) == (verdict, "real")


@pytest.mark.parametrize(
    ("version", "reason"), [("2.3.1+cpu", "virtual GPUs need 2.4"), ("1.13.1", "ddp_support.py needs 2.0")]
)
def test_a_torch_that_is_too_old_runs_nothing(project, packages, version, reason):
    write(packages, {"torch/version.py": f"__version__ = {version!r}", "torch/__init__.py": ""})
    report = verify(project, "pkg")
    assert (report["verdict"], effects(report)) == ("not verified", {})
    assert reason in reasons(report)


@pytest.mark.parametrize(("imports", "effect"), [("os", "broken"), ("lib", "unchanged")])
def test_the_support_file_must_be_as_easy_to_import_as_the_project(project, monkeypatch, imports, effect):
    monkeypatch.setattr(tests, "RETRIES", 0)
    base = {"lib.py": "", "scripts/run.py": f"import {imports}"}
    with_branch(project, base, {"ddp_support.py": "", "scripts/run.py": f"import ddp_support, {imports}"})
    _, report = report_of("verify", project, "--test", "python scripts/run.py")
    assert effects(report) == {"the test command": effect}


USES_FILES = """
import os, shutil, pytest
from pathlib import Path

@pytest.mark.parametrize("name", ["data/set", "loose", "built/ext.so", "far/set", "alias", "library/net.py"])
def test_can_read_and_spoil(name):
    assert Path(name).read_text() == "original"
    Path(name).write_text("spoilt")

def test_can_remove():
    shutil.rmtree("data")

def test_too_large():
    assert not os.path.exists("huge")

def test_linked_data_is_read_only():
    assert Path("shared/set").read_text() == "original"
    with pytest.raises(PermissionError):
        Path("shared/set").write_text("spoilt")

@pytest.mark.parametrize("harm", [lambda path: open(path, "a"), os.remove, shutil.rmtree], ids=range(3))
def test_absolute_paths_are_read_only(harm):
    with pytest.raises(PermissionError):
        harm(os.environ["CHECKOUT"] + "/loose")
"""


def test_tests_get_untracked_files_and_cannot_change_them(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKOUT", str(project))
    probe = machine.probe
    monkeypatch.setattr(machine, "probe", lambda *arguments: replace(probe(*arguments), can_mount=False))
    outside = write(tmp_path / "outside", {"set": "original"})
    (project / "far").symlink_to(outside)
    (project / "alias").symlink_to(project / "aliased")
    commit(project / "library", {"net.py": "original"})
    settings = "[tool.migrate-ddp]\ncopy-limit-mb = 1\nlink = ['shared']"
    base = {
        "test_it.py": USES_FILES,
        ".gitignore": "data\n*.so\n",
        "built/a.py": "",
        "pyproject.toml": settings,
    }
    with_branch(project, base, {"built/a.py": "a = 1"})
    write(project, dict.fromkeys(["data/set", "loose", "built/ext.so", "aliased", "shared/set"], "original"))
    write(project, {"huge/set": bytes(2_000_000)})
    before = snapshot(project)
    _, report = report_of("verify", project)
    results = [(test["before"], test["after"]) for test in report["verification"]["tests"]]
    assert results == [("passed", "passed")] * 12
    assert (snapshot(project), (outside / "set").read_text()) == (before, "original")
    assert "The runs went without huge," in report["notes"][-1]
    assert git(project, "worktree", "list").count("\n") == 0


USES_LARGE_FILES = """
import os, shutil, subprocess
from pathlib import Path

def test_can_read():
    assert Path("huge/deep/set").read_bytes()[:8] == b"original"

def test_other_programs_cannot_write():
    for target in ("huge/deep/set", "$CHECKOUT/loose", "$CHECKOUT/new"):
        assert subprocess.run(f'echo spoilt > "{target}"', shell=True).returncode

def test_python_writes_to_a_copy():
    with open("huge/log", "a") as log:
        log.write(" and more")
    assert Path("huge/log").read_text() == "original and more"

def test_can_remove():
    shutil.rmtree("huge")
"""


def test_large_data_is_linked_where_the_kernel_protects_it(project, tmp_path, monkeypatch):
    if not machine.probe(interpreter.choose(None), tmp_path).can_mount:
        pytest.skip("this system has no mount namespaces")
    monkeypatch.setenv("CHECKOUT", str(project))
    base = {"test_it.py": USES_LARGE_FILES, "pyproject.toml": "[tool.migrate-ddp]\ncopy-limit-mb = 1"}
    with_branch(project, base, {"a.py": ""})
    write(project, {"huge/deep/set": b"original" * 250_000, "huge/log": "original", "loose": "original"})
    before = snapshot(project)
    _, report = report_of("verify", project)
    assert [(test["before"], test["after"]) for test in report["verification"]["tests"]] == [
        ("passed",) * 2
    ] * 4
    assert (snapshot(project), report["notes"]) == (before, [])
