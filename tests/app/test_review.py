"""`review`: its questions, its memory, and what it does to a branch."""

import json

import pexpect
import pytest
from click.testing import CliRunner

from codemods import engine
from codemods.options import Options
from migrate_ddp.cli import main
from tests.app.helpers import BROKEN, COMMAND, FIXED, cli, commit, git, report_of, snapshot, write
from tests.app.lab import TRAINING, TWO_FAULTS, UNSAFE, on_branch, with_remote


def review(project, answers, *options):
    arguments = ["review", str(project), "--no-verify", *options]
    typed = "".join(f"{answer}\n" for answer in answers)
    return CliRunner().invoke(main, arguments, input=typed, catch_exceptions=False)


def migrated(project, files, *options):
    cli("migrate", commit(project, files), "--no-verify", *options)
    return project


def first_only(text):
    return text.replace(".data[0]", ".item()", 1)


def test_in_a_real_terminal(project):
    commit(project, {"loss.py": TWO_FAULTS, "net.py": UNSAFE})
    cli("migrate", project, "--no-verify", "--test", "grep -c item loss.py")
    terminal = pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], "review", str(project)], encoding="utf-8", timeout=120
    )
    dialogue = [
        ("+    return loss.item()", "?"),
        ("e - explain the rule", "e"),
        ("Why it matters", "y"),
        ("l1_loss", "n"),
        ("UNSAFE", "y"),
    ]
    for expected, answer in dialogue:
        terminal.expect_exact(expected)
        terminal.expect_exact("Accept this change")
        terminal.sendline(answer)
    terminal.expect_exact("Accepted 2, dropped 1.")
    terminal.expect_exact("Dropped in review")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 1
    assert on_branch(project, "loss.py") == first_only(TWO_FAULTS)
    assert "ModuleList" in on_branch(project, "net.py")
    report = json.loads((project / ".git/migrate-ddp/migrate-ddp/migrate/report.json").read_text())
    assert report["commit"] == git(project, "rev-parse", "migrate-ddp")
    assert report["verification"]["test_command"] == "grep -c item loss.py"


def test_ctrl_c_keeps_the_branch_and_the_decisions(project):
    before = git(migrated(project, {"loss.py": TWO_FAULTS}), "rev-parse", "migrate-ddp")
    terminal = pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], "review", str(project)], encoding="utf-8", timeout=120
    )
    terminal.expect_exact("Accept this change")
    terminal.sendline("n")
    terminal.expect_exact("Accept this change")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert (terminal.wait(), git(project, "rev-parse", "migrate-ddp")) == (130, before)
    assert "(dropped before)" in review(project, ["", ""]).stderr
    assert on_branch(project, "loss.py").count(".data[0]") == 1


def test_decisions_outlive_edits_and_hold_for_migrate(project):
    review(commit(project, {"loss.py": TWO_FAULTS, "net.py": UNSAFE}), "yny")
    moved = TWO_FAULTS.replace("def error", "def new(x):\n    return F.relu(x).sum().data[0]\n\n\ndef error")
    migrated(project, {"loss.py": moved, "net.py": f"# A comment.\n{UNSAFE}"}, "--branch", "again")
    assert on_branch(project, "loss.py", "again") == moved.replace(".data[0]", ".item()", 2)
    assert "ModuleList" in on_branch(project, "net.py", "again")


def test_a_key_holds_whatever_an_earlier_rule_did_to_its_line():
    source = b"import torch\n\ndef f(x):\n    return torch.zeros(1).cuda(async=True).sum().data[0]\n"

    def keys_if(earlier):
        seen = set()

        def choose(proposal):
            seen.update(proposal.keys)
            return earlier and proposal.rule == "async-keyword"

        steps = engine.rewrite({"a.py": source}, Options(), choose).steps
        assert len(steps) == earlier
        return seen

    assert keys_if(True) == keys_if(False)
    assert len(keys_if(True)) == 2


@pytest.mark.parametrize(
    ("answers", "items", "registered"),
    [(["", "", ""], 2, False), ("an", 2, False), ("dy", 0, True), ("nq", 1, False), ("xyyy", 2, True)],
)
def test_answers(project, answers, items, registered):
    assert review(commit(project, {"loss.py": TWO_FAULTS, "net.py": UNSAFE}), answers).exit_code < 2
    assert on_branch(project, "loss.py").count(".item()") == items
    assert ("ModuleList" in on_branch(project, "net.py")) == registered


@pytest.mark.parametrize(
    ("answer", "changed"), [("y", ["checkpoints.py", "ddp_support.py", "train.py"]), ("n", [])]
)
def test_a_conversion_is_one_change_across_its_files(project, answer, changed):
    result = review(migrated(project, TRAINING), answer)
    assert result.stderr.count("Accept this change") == 1
    assert git(project, "diff", "--name-only", "main", "migrate-ddp").split() == changed


def test_added_commits_are_kept_and_the_checkout_follows(project):
    git(migrated(project, {"loss.py": TWO_FAULTS}), "switch", "migrate-ddp")
    edited = "# Mine.\n" + (project / "loss.py").read_text()
    git(write(project, {"loss.py": edited, "weights.bin": b"\0\xff\r\n"}), "add", ".")
    git(project, "commit", "--author=Someone <someone@localhost>", "-m", "Füge hinzu\n\nWith a body.")
    git(project, "commit", "--allow-empty", "-m", "Empty")
    log = ("log", "-2", "--format=%an %ad %B")
    before = git(write(project, {"untracked.txt": "x"}), *log)
    assert review(project, "yn").exit_code == 1
    assert git(project, *log) == before
    assert (project / "loss.py").read_text() == "# Mine.\n" + first_only(TWO_FAULTS)
    assert (project / "weights.bin").read_bytes() == b"\0\xff\r\n"
    assert git(project, "status", "--short") == "?? untracked.txt"
    review(project, "d")
    assert git(project, "rev-list", "--count", "main..migrate-ddp") == "2"
    review(project, "a")
    assert (git(project, *log), (project / "loss.py").read_text()) == (before, edited)


def conflicting(project):
    commit(project, {"loss.py": FIXED.replace("item()", "item() * 2")})


def amended(project):
    git(write(project, {"loss.py": FIXED + "# Mine.\n"}), "commit", "--amend", "--all", "--no-edit")


def merged(project):
    git(project, "switch", "-c", "side", "main")
    git(commit(project, {"side.txt": ""}), "switch", "migrate-ddp")
    git(project, "merge", "--no-edit", "side")


def uncommitted(project):
    write(project, {"loss.py": "unsaved = 1\n"})


@pytest.mark.parametrize(
    ("work", "cause"),
    [(conflicting, "conflicts"), (amended, "amended"), (merged, "merge commit"), (uncommitted, "Commit or")],
)
def test_work_that_cannot_be_carried_over_stops_the_rebuild(project, work, cause):
    git(migrated(project, {"loss.py": BROKEN}), "switch", "migrate-ddp")
    work(project)
    before = snapshot(project), git(project, "rev-parse", "migrate-ddp")
    result = review(project, "n")
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert (snapshot(project), git(project, "rev-parse", "migrate-ddp")) == before


def test_input_that_ends_early_builds_nothing(project):
    result = review(commit(project, {"loss.py": TWO_FAULTS}), "y")
    assert (result.exit_code, git(project, "branch")) == (2, "* main")


def test_the_options_of_the_first_run_hold_unless_given_again(project):
    migrated(project, {"loss.py": BROKEN, "net.py": UNSAFE}, "--select", "legacy")
    assert "UNSAFE" not in review(project, "y").stderr
    assert "UNSAFE" in review(project, "yy", "--select", "legacy,replication").stderr


def test_a_rebuilt_branch_replaces_our_push_but_nobody_elses(project, tmp_path):
    remote = with_remote(commit(project, {"loss.py": TWO_FAULTS}))
    report_of("migrate", project, "--no-verify", "--push")
    review(project, "yn", "--push")
    assert on_branch(remote, "loss.py") == first_only(TWO_FAULTS)
    git(tmp_path, "clone", "--branch=migrate-ddp", str(remote), "other")
    git(commit(tmp_path / "other", {"theirs.txt": "theirs"}), "push")
    git(project, "fetch")
    result = review(project, "yy", "--push")
    assert (result.exit_code, "not pushed" in result.stderr) == (2, True)
    assert on_branch(remote, "theirs.txt") == "theirs"
