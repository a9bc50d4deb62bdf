"""check, diff, fix, rules, explain and run."""

import os
import resource
import subprocess
import sys

import pytest

from codemods.rules import RULES
from migrate_ddp.git import patch
from migrate_ddp.project import interpreter
from tests.app.helpers import BROKEN, COMMAND, FIXED, cli, commit, git, report_of, write


def test_check_names_the_place_and_the_fix(project):
    status, [finding] = report_of("check", write(project, {"loss.py": BROKEN}))
    assert status == 1
    assert {"rule", "column", "message"} < set(finding)
    assert [finding[key] for key in ("path", "line", "group", "fix")] == [
        "my project/loss.py",
        6,
        "legacy",
        "safe",
    ]
    assert cli("check", project).stdout.startswith("my project/loss.py:6:")


def test_check_passes_clean_code(project):
    assert report_of("check", write(project, {"loss.py": FIXED})) == (0, [])


def test_check_loads_nothing_slow_and_runs_no_code(project):
    commit(project, {"loss.py": BROKEN, "setup.py": "open('ran', 'w')"})
    command = [sys.executable, "-X", "importtime", "-m", "migrate_ddp", "check", project]
    imports = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in imports}
    assert "codemods.engine" in loaded
    assert loaded.isdisjoint({"libcst", "git", "rich", "torch"})
    assert not list(project.parent.rglob("ran"))


def test_fix_goes_on_after_a_file_that_does_not_parse(project):
    result = cli("fix", write(project, {"bad.py": "import torch(\n", "loss.py": BROKEN}))
    assert result.exit_code == 1
    assert "my project/bad.py:1: error:" in result.stderr
    assert (project / "loss.py").read_text() == FIXED


def test_fix_of_a_named_file_leaves_the_others(project):
    write(project, {"a.py": BROKEN, "b.py": BROKEN})
    assert cli("fix", project / "a.py").exit_code == 0
    assert [(project / name).read_text() for name in ("a.py", "b.py")] == [FIXED, BROKEN]


def test_fix_changes_nothing_when_the_disk_takes_no_more(project):
    files = {"a.py": BROKEN, "b.py": BROKEN + "#" * 5000}
    done = subprocess.run(
        [*COMMAND, "fix", write(project, files)],
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
    )
    assert (done.returncode, b"No file was changed" in done.stderr) == (2, True)
    assert {file.name: file.read_text() for file in project.iterdir()} == files


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_fix_keeps_a_files_owner(project):
    os.chown(file := write(project, {"loss.py": BROKEN}) / "loss.py", 1234, 5678)
    cli("fix", project)
    assert (file.read_text(), file.stat().st_uid, file.stat().st_gid) == (FIXED, 1234, 5678)


def test_in_a_hook_ignored_files_are_still_left_alone(project, monkeypatch):
    commit(project, {".gitignore": "old.py", "part/old.py": BROKEN, "part/new.py": FIXED})
    monkeypatch.setenv("GIT_DIR", str(project / ".git"))
    assert report_of("check", project / "part") == (0, [])


def test_a_patch_keeps_the_blank_line_between_two_edits_of_a_long_file():
    old = b"".join(b"line %d\n\n" % number for number in range(300))
    new = old.replace(b"line 150\n", b"first\n").replace(b"line 151\n", b"second\n")
    assert b"-line 150\n+first\n \n-line 151\n+second\n" in patch.unified({"a": old}, {"a": new})


def test_a_patch_applies_under_autocrlf(project):
    git(commit(project, {"loss.py": BROKEN}), "config", "core.autocrlf", "true")
    (project / "loss.py").unlink()
    git(project, "restore", ".")
    git(project, "apply", stdin=cli("diff", project).stdout_bytes)
    assert (project / "loss.py").read_bytes() == FIXED.replace("\n", "\r\n").encode()


@pytest.mark.parametrize("applied_in", ["", "part"])
def test_diff_of_a_subfolder_applies_like_a_git_diff(project, applied_in):
    content = "# coding: latin-1\n# café\n{}"
    commit(project, {"part/loss.py": content.format(BROKEN).replace("\n", "\r\n").encode("latin-1")})
    result = cli("diff", project / "part")
    assert (result.exit_code, git(project, "status", "--short")) == (1, "")
    git(project / applied_in, "apply", stdin=result.stdout_bytes)
    assert (project / "part/loss.py").read_text("latin-1") == content.format(FIXED)
    assert cli("diff", project).exit_code == 0


@pytest.mark.parametrize(
    ("settings", "options", "reported"),
    [
        ('ignore = ["legacy"]', [], 0),
        ('ignore = ["legacy"]', ["--ignore", "ddp,replication"], 2),
        ("", ["--select", "ddp"], 0),
        ('exclude = ["vendor"]', [], 1),
        ('exclude = ["src/v*/"]', [], 1),
        ('exclude = ["*.py"]', [], 0),
    ],
)
def test_settings_and_options_choose_what_is_reported(project, settings, options, reported):
    write(project, {"pyproject.toml": f"[tool.migrate-ddp]\n{settings}", "src/a.py": BROKEN})
    write(project, {"src/vendor/b.py": BROKEN})
    assert len(report_of("check", project / "src", *options)[1]) == reported


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("selct = []", "'selct' is not a setting"),
        ('select = "ddp"', "select must be a list of strings"),
        ("gpus = 0", "gpus must be a positive whole number"),
        ("version = 2", "need a newer migrate-ddp"),
        ("select = [", "is not valid TOML"),
        ('select = ["nonsense"]', "'nonsense' is neither a rule nor a group"),
    ],
)
def test_bad_settings_are_refused(project, settings, message):
    result = cli("check", write(project, {"pyproject.toml": f"[tool.migrate-ddp]\n{settings}"}))
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent"], "absent: no such file or folder"),
        (["fix", "notes.txt"], "not a kind of file"),
        (["fix", ".", "part"], "overlap"),
        (["check", "--python", "absent"], "no such interpreter"),
        (["check", "--python", "true"], "not a Python 3 interpreter"),
        (["migrate", "absent"], "absent: no such folder"),
        (["migrate", "."], "is not in a git repository"),
        (["explain", "nonsense"], "is not a rule"),
        (["run", "train.py"], "try `python train.py`"),
        (["demo", "part"], "is not empty"),
    ],
)
def test_mistakes_get_a_message(tmp_path, arguments, message):
    write(tmp_path, {"notes.txt": "", "part/a.py": ""})
    result = cli(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_every_rule_is_listed_and_explained():
    assert [line.split()[0] for line in cli("rules").stdout.splitlines()] == list(RULES)
    assert all(cli("explain", name).stdout == rule.page() for name, rule in RULES.items())


def test_run_passes_on_arguments_and_the_exit_code():
    script = "import os, sys; print(os.environ['MIGRATE_DDP_VIRTUAL_GPUS'], *sys.argv[1:]); sys.exit(7)"
    command = [*COMMAND, "run", "--gpus", "3", "--", sys.executable, "-c", script, "--gpus", "a b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "3 --gpus a b\n")


def test_libraries_are_found_without_running_the_environments_code(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    write(packages, {"hook.pth": "import os; os.mkdir('ran')\n"})
    assert interpreter.choose("env").libraries == (packages,)
    assert not (tmp_path / "ran").exists()
