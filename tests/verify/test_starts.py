"""With no data and no options, each changed module is imported and each converted script started."""

import subprocess
import sys
from pathlib import Path

import pytest

from migrate_ddp.project.discovery import Sources
from migrate_ddp.verify.starts.ways import Ways
from tests.app.helpers import cli, commit, git, report_of, with_branch, write
from tests.helpers import as_files

PARSES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
"""
TRAINS = """
import torch

if __name__ == "__main__":
    arguments = parser.parse_args()
    torch.nn.DataParallel(torch.nn.Linear(2, 2))(torch.load(arguments.data)).sum().backward()
"""


def outcomes(report):
    return {start["command"]: start["effect"] for start in report["verification"]["starts"]}


@pytest.mark.parametrize(
    ("before", "after", "effect", "verdict"),
    [
        ("", "import absent", "broken", "failed"),
        ("", "from .. import neighbour", "broken", "failed"),
        ("", "import os; os._exit(3)", "broken", "failed"),
        ("open('data')", "import ddp_support; open('data')", "broken", "failed"),
        ("import absent", "import ddp_support, absent", "broken", "failed"),
        ("import absent", "import absent, os", "stops", "not verified"),
        ("f(async=True)", "import absent", "stops", "not verified"),
        ("", "import os", "works", "not verified"),
    ],
)
def test_only_a_new_error_fails_the_branch(project, before, after, effect, verdict):
    with_branch(project, {"main.py": "import nets.a", "nets/a.py": before}, {"nets/a.py": after})
    _, report = report_of("verify", project, "--select", "ddp")
    assert (outcomes(report), report["verdict"]) == ({"import nets.a": effect}, verdict)


def test_an_installed_package_must_import_without_its_neighbours(project):
    base = {"setup.py": "setup(packages=['lib'])", "lib/__init__.py": "", "lib/io.py": "", "helper.py": ""}
    _, report = report_of("verify", with_branch(project, base, {"lib/io.py": "import helper"}))
    assert outcomes(report) == {"import lib.io": "broken"}


@pytest.mark.parametrize(("vendored", "effect"), [("", "works"), ("x.cuda(async=True)", "crashes")])
def test_an_installed_copy_of_a_package_matters_only_if_the_package_changed(project, vendored, effect):
    base = {
        "vendor/setup.py": "setup(packages=['jinja2'])",
        "vendor/jinja2/__init__.py": "",
        "vendor/jinja2/extra.py": vendored,
        "pages.py": "import sys\nsys.path.append('vendor')\nimport jinja2",
        "run.py": "import pages" + PARSES + TRAINS,
    }
    _, report = report_of("migrate", commit(project, base))
    assert {it["path"]: it["effect"] for it in report["verification"]["starts"]}["run.py"] == effect


def test_a_script_does_not_see_the_projects_folder_unless_it_did(project):
    base = {"tools/run.py": "if __name__ == '__main__': pass"}
    changes = {"ddp_support.py": "", "tools/run.py": "import ddp_support\n" + base["tools/run.py"]}
    _, report = report_of("verify", with_branch(project, base, changes))
    assert outcomes(report) == {"python tools/run.py": "broken"}


def test_the_launch_command_is_one_that_was_started_and_works(project):
    files = {"lab/options.py": PARSES, "lab/train.py": "from lab.options import parser" + TRAINS}
    status, report = report_of("migrate", commit(project, files))
    [command] = report["launch_commands"]
    assert (status, command) == (0, "torchrun --nproc-per-node 2 -m lab.train")
    assert outcomes(report) == {command: "works"}
    assert report["verify_commands"][0].endswith("--run '-m lab.train ARGS'")
    git(project, "switch", "migrate-ddp")
    local = command.replace("torchrun", f"{sys.executable} -m torch.distributed.run --standalone", 1)
    done = subprocess.run(local, shell=True, cwd=project, capture_output=True, text=True)
    assert "required: --data" in done.stderr


def test_a_script_that_crashes_at_import_is_left_to_do(project):
    nets = "from lost.layers import Net\ntry:\n    import optional\nexcept ImportError:\n    pass"
    files = {"train.py": "import absent, nets" + PARSES + TRAINS, "nets.py": nets}
    result = cli("migrate", commit(project, files))
    left = result.stdout.partition("Left to do by hand")[2].partition("\nChecks")[0]
    assert (result.exit_code, "Nothing" in left) == (1, False)
    assert "crashes at import, as the original does: ModuleNotFoundError: No module named 'absent'" in left
    assert "The scripts import `absent`, `lost`. Install" in left


def test_a_script_that_fails_only_on_ranks_fails_the_branch(project):
    script = "import os\nassert 'RANK' not in os.environ" + PARSES + TRAINS
    commit(project, {"train.py": script.replace("environ", "environ  # migrate-ddp: ignore")})
    _, report = report_of("migrate", project)
    assert (list(outcomes(report).values()), report["verdict"]) == (["broken"], "failed")


MAIN = "\nif __name__ == '__main__': pass"


@pytest.mark.parametrize(
    ("files", "run", "command"),
    [
        ({"a b/train.py": MAIN}, "", "torchrun 'a b/train.py'"),
        ({"lab/train.py": MAIN, "README.md": "$ python -m lab.train"}, "", "torchrun -m lab.train"),
        ({"lab/train.py": MAIN, "go.sh": "python3 -u -m lab.train"}, "", "torchrun -m lab.train"),
        ({"lab/train.py": "from . import a" + MAIN, "lab/a.py": ""}, "", "torchrun -m lab.train"),
        ({"code/lab/train.py": "from . import a" + MAIN}, "", "cd code && torchrun -m lab.train"),
        ({"lab/__main__.py": "", "lab/__init__.py": ""}, "", "torchrun -m lab"),
        (
            {"lab/train.py": "import a, b" + MAIN, "lab/a.py": "", "b.py": ""},
            "",
            "PYTHONPATH=. torchrun lab/train.py",
        ),
        ({"lab/train.py": MAIN}, "cd lab && train.py --lr 1", "cd lab && torchrun train.py"),
    ],
)
def test_without_a_run_the_command_follows_the_repository(files, run, command):
    ways = Ways(Sources(Path("project"), as_files(files)), run)
    assert ways.to_start(next(iter(files)))[0].command(["torchrun"]) == command


def test_a_module_may_count_on_its_script_for_the_path_and_on_a_terminal(project):
    script = "import os, sys\n{}import saving" + MAIN
    saving = "import os\nrows, columns = os.popen('stty size').read().split()\n"
    append = "sys.path.append(os.path.join(os.path.dirname(os.path.abspath(__file__)), '..'))\n"
    base = {"tools/run.py": script.format(""), "tools/saving.py": saving}
    changes = {"tools/run.py": script.format(append), "tools/saving.py": saving + "import ddp_support"}
    _, report = report_of("verify", with_branch(project, base, changes | {"ddp_support.py": ""}))
    assert outcomes(report) == {"python tools/run.py": "works", "import saving": "works"}


def test_a_script_is_started_where_it_finds_its_files_and_untracked_code_finds_the_copy(project):
    paths = "import pathlib, sys\nsys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))"
    script = "import paths, nets\nopen('settings.json')" + MAIN
    base = {".gitignore": "paths.py", "src/run.py": script, "src/settings.json": "", "nets.py": ""}
    with_branch(project, base, {"ddp_support.py": "", "src/run.py": script.replace("nets", "ddp_support")})
    _, report = report_of("verify", write(project, {"src/paths.py": paths}))
    assert outcomes(report) == {"cd src && python run.py": "works"}


def test_an_error_behind_one_that_a_legacy_fix_mends_is_not_the_branchs(project):
    reader = "from collections import Iterable\nopen('data')"
    _, report = report_of("migrate", commit(project, {"main.py": "import reader", "reader.py": reader}))
    assert outcomes(report) == {"import reader": "stops"}
