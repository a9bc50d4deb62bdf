"""What `migrate` does to a repository, in the states in which people keep theirs."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from codemods.rules import RULES
from migrate_ddp.git import command as git_command
from migrate_ddp.git.repository import Repository
from tests.app.helpers import (
    BROKEN,
    COMMAND,
    CORPUS,
    FIXED,
    TWO_DEVICES,
    cli,
    commit,
    git,
    report_of,
    snapshot,
    write,
)
from tests.app.lab import TRAINING, is_over, wait_for, with_remote


def test_one_commit_for_each_rule_says_why(project):
    shutil.copytree(CORPUS / "migrate_ddp_demo", project, dirs_exist_ok=True)
    _, report = report_of("migrate", commit(project, {}), "--no-verify", "--gpus", "4")
    commits = git(project, "rev-list", "--reverse", "main..migrate-ddp").split()
    assert commits == [change["commit"] for change in report["changes"]]
    assert len({change["rule"] for change in report["changes"]}) == len(commits) >= 4
    for change in report["changes"]:
        message = git(project, "log", "-1", "--format=%B", change["commit"])
        assert message.startswith(f"{RULES[change['rule']].title}\n\n{change['why']}\n")
    assert report["launch_commands"] == ["torchrun --nproc-per-node 4 train.py"]


def test_the_checkout_is_untouched_and_uncommitted_work_is_left_out(project):
    commit(project, {"loss.py": BROKEN, "staged.py": "", "stashed.py": ""})
    git(write(project, {"stashed.py": "a = 1"}), "stash")
    git(write(project, {"staged.py": "b = 1"}), "add", "staged.py")
    write(project, {"loss.py": f"{BROKEN}# unsaved\n", "new.py": BROKEN})
    before = snapshot(project), git(project, "stash", "list"), git(project, "worktree", "list")
    result = cli("migrate", project, "--test", "echo changed > staged.py")
    assert (snapshot(project), git(project, "stash", "list"), git(project, "worktree", "list")) == before
    assert git(project, "diff", "--name-only", "main", "migrate-ddp") == "loss.py"
    assert git(project, "show", "migrate-ddp:loss.py") == FIXED.strip()
    assert "Uncommitted changes were left out: loss.py, staged.py, new.py." in result.stdout


def test_the_report_is_stored_and_starts_with_the_verdict(project):
    result = cli("migrate", commit(project, {"loss.py": BROKEN, "bad.py": "import torch(\n"}))
    assert result.exit_code == 1
    assert result.stdout.startswith("\nVerification: not verified")
    assert "Left to do by hand\n  to do  bad.py:1" in result.stdout
    assert "The project has no tests" in result.stdout
    folder = project / ".git/migrate-ddp/migrate-ddp/migrate"
    assert json.loads((folder / "report.json").read_text())["version"] == 1
    assert "`bad.py:1`" in (folder / "report.md").read_text()


@pytest.mark.parametrize("existing", ["migrate-ddp", "migrate-ddp/old"])
def test_an_existing_branch_is_never_overwritten(project, existing):
    git(commit(project, {"loss.py": BROKEN}), "branch", existing)
    status, report = report_of("migrate", project)
    assert (status, report["branch"]) == (0, "migrate-ddp-2")
    assert git(project, "rev-parse", existing) == git(project, "rev-parse", "main")
    assert report_of("migrate", project, "--branch", "lab/ddp")[1]["branch"] == "lab/ddp"


def test_a_second_try_takes_the_next_name_and_verify_finds_it(project):
    cli("migrate", commit(project, {"loss.py": BROKEN}), "--no-verify")
    commit(project, {"check.py": f"import loss\n{TWO_DEVICES}"})
    assert report_of("migrate", project, "--test", "grep data loss.py")[1]["verdict"] == "failed"
    commit(project, {"notes.txt": "second"})
    _, report = report_of("verify", project, "--test", "python check.py")
    assert report["branch"] == "migrate-ddp-2"
    assert "HEAD has 1 commit that neither side" in report["notes"][0]
    assert "replaces the failure" in report["notes"][1]


def test_a_failed_verification_leaves_a_marked_branch(project):
    status, report = report_of("migrate", commit(project, {"loss.py": BROKEN}), "--test", "grep data loss.py")
    assert (status, report["verdict"]) == (1, "failed")
    assert git(project, "log", "-1", "--format=%s", "migrate-ddp").startswith("[verification failed]")


def test_nothing_to_change_makes_no_branch(project):
    assert cli("migrate", commit(project, {"loss.py": FIXED})).exit_code == 0
    assert git(project, "branch") == "* main"


def detached(project):
    git(project, "switch", "--detach")
    return project


def linked_worktree(project):
    git(project, "worktree", "add", "../linked")
    return project.parent / "linked"


def shallow(project):
    git(commit(project, {}), "clone", "--depth=1", project.as_uri(), "../shallow")
    return project.parent / "shallow"


def sparse(project):
    git(project, "sparse-checkout", "set", "elsewhere")
    return project


def with_failing_hooks(project):
    for hook in ("pre-commit", "post-checkout", "reference-transaction"):
        (write(project, {f".git/hooks/{hook}": "#!/bin/sh\nexit 1\n"}) / ".git/hooks" / hook).chmod(0o755)
    return project


def with_autocrlf(project):
    git(project, "config", "core.autocrlf", "true")
    return project


def in_a_subfolder(project):
    return project / "-a b"


@pytest.mark.parametrize(
    "state", [detached, linked_worktree, shallow, sparse, with_failing_hooks, with_autocrlf, in_a_subfolder]
)
def test_git_states(project, state):
    (write(project, {"-a b/löss.py": BROKEN}) / "-a b/löss.py").chmod(0o755)
    folder = state(commit(project, {}))
    status, report = report_of("migrate", folder, "--test", "git log && git diff --quiet && grep -r loss .")
    assert (status, report["verification"]["tests"][0]["after"]) == (0, "passed")
    assert git(folder, "show", "migrate-ddp:-a b/löss.py") == FIXED.strip()
    assert git(folder, "diff", "--raw", "HEAD", "migrate-ddp").startswith(":100755 100755 ")


def test_a_sha256_repository(project):
    git(project, "init", "--object-format=sha256", "--initial-branch=main")
    _, report = report_of("migrate", commit(project, {"loss.py": BROKEN}), "--test", "git diff --quiet")
    assert (len(report["commit"]), report["verification"]["tests"][0]["after"]) == (64, "passed")
    assert git(project, "show", "migrate-ddp:loss.py") == FIXED.strip()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_git_quotes_or_that_are_not_utf8(project):
    names = [os.fsdecode(b"l\xe4tin.py"), "new\nline.py", "back\\slash.py", 'a"quote.py', ":colon.py"]
    assert cli("migrate", commit(project, dict.fromkeys(names, BROKEN)), "--no-verify").exit_code == 0
    git(project, "switch", "migrate-ddp")
    assert {name: (project / name).read_text() for name in names} == dict.fromkeys(names, FIXED)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="Git LFS is not installed")
def test_lfs_data_reaches_the_tests_and_a_source_in_lfs_is_named(project):
    git(commit(project, {}), "lfs", "install", "--local")
    git(project, "lfs", "track", "*.bin", "large.py")
    before = snapshot(commit(project, {"loss.py": BROKEN, "large.py": BROKEN, "data.bin": "content"}))
    _, report = report_of("migrate", project, "--test", "grep content data.bin")
    assert report["verification"]["tests"][0]["after"] == "passed"
    assert [(it["path"], "Git LFS" in it["message"]) for it in report["problems"]] == [("large.py", True)]
    assert snapshot(project) == before


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="Git LFS is not installed")
def test_an_lfs_file_that_cannot_be_downloaded_stays_a_pointer(project):
    git(commit(project, {}), "lfs", "install", "--local")
    git(project, "lfs", "track", "*.bin")
    commit(project, {"loss.py": BROKEN, "weights.bin": "content"})
    shutil.rmtree(project / ".git/lfs/objects")
    _, report = report_of("migrate", project, "--test", "grep git-lfs weights.bin")
    assert report["verification"]["tests"][0]["after"] == "passed"


def test_only_the_projects_own_committed_files_change(tmp_path, monkeypatch):
    outside = write(tmp_path / "outside", {"far.py": BROKEN})
    project = write(tmp_path / "-$HOME ~ 'x'", {"env/pyvenv.cfg": "", "env/lib/a.py": BROKEN})
    (project / "link.py").symlink_to(outside / "far.py")
    commit(project / "submodule", {"a.py": BROKEN})
    commit(project, {".gitignore": "ignored.py", "ignored.py": BROKEN, "loss.py": BROKEN})
    assert cli("migrate", "--no-verify", "--", project.name).exit_code == 0
    assert git(project, "diff", "--name-only", "main", "migrate-ddp") == "loss.py"
    assert cli("fix", "--", project.name).exit_code == 0
    assert [file.name for file in tmp_path.rglob("*.py") if file.read_text() != BROKEN] == ["loss.py"]


@pytest.mark.parametrize("command", [["fix"], ["migrate", "--no-verify"]])
def test_a_link_in_the_support_files_place_is_not_followed(project, tmp_path, command):
    (project / "ddp_support.py").symlink_to(write(tmp_path, {"far.py": "precious"}) / "far.py")
    before = snapshot(commit(project, TRAINING))
    result = cli(*command, project)
    assert (result.exit_code, "link" in result.stderr) == (2, True)
    assert (snapshot(project), git(project, "branch")) == (before, "* main")


def test_gits_variables_from_a_hook_do_not_aim_the_copy_at_the_checkout(project, monkeypatch):
    before = snapshot(commit(project, {"loss.py": BROKEN}))
    monkeypatch.setenv("GIT_DIR", str(project / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(project / ".git/index"))
    assert cli("migrate", project, "--test", "git rm loss.py").exit_code == 0
    assert snapshot(project) == before


def test_the_copy_gets_no_hooks_from_the_users_template(project, tmp_path, monkeypatch):
    repository = Repository(commit(project, {"a.py": ""}))
    template = write(tmp_path / "template", {"hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    settings = write(tmp_path, {"gitconfig": f"[init]\ntemplateDir = {template}\n"}) / "gitconfig"
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    repository.export(git(project, "rev-parse", "HEAD"), tmp_path / "copy")
    assert (tmp_path / "copy/a.py").exists()
    assert not (tmp_path / "copy/.git/hooks").exists()


def test_a_hook_that_may_run_can_use_patterns(project):
    hook = write(
        commit(project, {"a.py": ""}), {".git/hooks/pre-push": "#!/bin/sh\ngit ls-files '*.py' > seen\n"}
    )
    (hook / ".git/hooks/pre-push").chmod(0o755)
    git_command.run(project, "push", str(with_remote(project)), "main:copy", as_the_user=True)
    assert (project / "seen").read_text() == "a.py\n"


def test_a_tag_does_not_hide_the_branch(project):
    git(commit(project, {"loss.py": BROKEN}), "tag", "migrate-ddp")
    _, report = report_of("migrate", project, "--no-verify")
    assert Repository(project).commit_of("migrate-ddp") == report["commit"]


def test_a_url_is_cloned_here(project, tmp_path):
    git(commit(project, {"loss.py": BROKEN}), "clone", "--bare", ".", "../remote/paper.git")
    assert cli("migrate", (tmp_path / "remote/paper.git").as_uri()).exit_code == 0
    assert git(tmp_path / "paper", "show", "migrate-ddp:loss.py") == FIXED.strip()
    assert "migrate-ddp" not in git(tmp_path / "remote/paper.git", "branch")


def test_what_cannot_be_migrated_is_refused(project):
    git(project, "init")
    assert "has no commits yet" in cli("migrate", project).stderr
    write(commit(project, {"a.py": ""}), {"new/b.py": ""})
    assert "is committed" in cli("migrate", project / "new").stderr
    assert "not a valid name" in cli("migrate", project, "--branch=-x").stderr
    assert "has no branch or commit 'migrate-ddp'" in cli("verify", project).stderr
    assert "adds nothing" in cli("verify", project, "--branch", "HEAD").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the supervisor")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGHUP])
def test_a_killed_run_leaves_no_process_copy_or_branch(project, tmp_path, monkeypatch, stop):
    monkeypatch.setenv("TMPDIR", str(write(tmp_path / "scratch", {".keep": ""})))
    commit(project, {"loss.py": BROKEN})
    test = "(setsid sleep 100 & echo $! > started); sleep 100"
    with subprocess.Popen([*COMMAND, "migrate", project, "--test", test]) as tool:
        orphan = psutil.Process(int(wait_for("scratch", "started", tool)))
        started = psutil.Process(tool.pid).children(recursive=True)
        tool.send_signal(stop)
    assert orphan in started
    assert all(is_over(process.pid) for process in started)
    assert os.listdir("scratch") == [".keep"]
    assert git(project, "branch") == "* main"
    assert not list(project.rglob("*.lock"))


def test_what_does_not_concern_the_migration_is_only_a_note(project):
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": "import torch("}], "nbformat": 4})
    files = {"loss.py": BROKEN, "tf/old.py": "import tensorflow\nprint 'loss'\n", "tour.ipynb": notebook}
    status, report = report_of("migrate", commit(project, files), "--no-verify")
    assert (status, [note["path"] for note in report["out_of_scope"]]) == (0, ["tf/old.py", "tour.ipynb"])
    checked = cli("check", project, "--select", "ddp")
    assert (checked.exit_code, checked.stderr.count(": note: skipped")) == (0, 2)


def test_a_refusal_gives_the_line_in_the_checkout(project):
    script = """\
        import torch
        def read(loss): return loss.data[0]
        model = torch.nn.DataParallel(net)
        torch.distributed.init_process_group("nccl")
    """
    commit(project, {"train.py": script})
    assert "train.py:4:1: data-parallel" in cli("diff", project).stderr
    write(project, {"train.py": "# Not committed\n# yet.\n" + (project / "train.py").read_text()})
    [refusal] = report_of("migrate", project, "--no-verify")[1]["remaining"]
    assert git(project, "show", "migrate-ddp:train.py").splitlines()[1] == "import ddp_support as ddp"
    assert (refusal["line"], "(train.py:5)" in refusal["message"]) == (6, True)
