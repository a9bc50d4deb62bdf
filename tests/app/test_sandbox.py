"""Tests see the revision under test and the user's data, and cannot change the checkout."""

import subprocess
import sys
import sysconfig

import pytest

from migrate_ddp.project import interpreter
from migrate_ddp.verify import machine
from migrate_ddp.verify.testing import suite
from tests.app import restricted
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
    monkeypatch.setattr(suite, "RETRIES", 0)
    base = {"lib.py": "", "scripts/run.py": f"import {imports}"}
    with_branch(project, base, {"ddp_support.py": "", "scripts/run.py": f"import ddp_support, {imports}"})
    _, report = report_of("verify", project, "--test", "python scripts/run.py")
    assert effects(report) == {"the test command": effect}


USES_FILES = """
import shutil, subprocess, pytest
from pathlib import Path

@pytest.mark.parametrize("name", ["data/set", "loose", "built/ext.so", "far/set", "alias", "library/net.py"])
def test_can_read_and_overwrite(name):
    assert Path(name).read_text() == "original"
    subprocess.run(f"echo spoilt > {name}", shell=True, check=True)
    assert Path(name).read_text() == "spoilt\\n"

def test_can_read_what_is_large_or_linked():
    assert Path("huge/set").read_bytes()[:8] == Path("shared/set").read_bytes() == b"original"

def test_can_remove():
    shutil.rmtree("data")

def test_is_copied():
    assert not Path("kept").is_symlink()
"""


@pytest.mark.parametrize(
    ("limits", "failing"),
    [
        ((), {"test_is_copied"}),
        (("container",), set()),
        (("container", "old-kernel"), {"test_can_read_what_is_large_or_linked"}),
    ],
    ids=["layer", "landlock", "unprotected"],
)
def test_runs_get_untracked_files_and_change_only_their_own(project, tmp_path, limits, failing):
    outside = write(tmp_path / "elsewhere", {"set": "original"})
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
    names = ["data/set", "loose", "built/ext.so", "aliased", "shared/set", "kept"]
    write(project, dict.fromkeys(names, "original") | {"huge/set": b"original" * 250_000})
    before = snapshot(project)
    _, report = report_of("verify", project, "--allow-unprotected", *restricted.options(*limits))
    if not limits and not machine.probe(interpreter.choose(None), tmp_path, checkout=project).has_layer:
        pytest.skip("this system has no overlays")
    assert len(effects(report)) == 9
    assert {name for name, effect in effects(report).items() if effect != "unchanged"} == failing
    assert (snapshot(project), (outside / "set").read_text()) == (before, "original")
    assert any("The runs went without huge," in note for note in report["notes"]) == ("old-kernel" in limits)
    assert git(project, "worktree", "list").count("\n") == 0
