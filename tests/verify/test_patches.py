"""`--patch` reaches both sides of a verification, and never the branch."""

import pytest

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import Repository
from migrate_ddp.verify.patches import Patch
from tests.app.helpers import cli, git, patch_of, snapshot, with_branch


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_patch_fits_next_to_a_converted_line(project, end):
    def lines(text):
        return {"a b.py": (end.join(text.split()) + end).encode()}

    with_branch(project, lines("a b c d"), lines("new a B c d"))
    file = patch_of(project, lines("a b small d last") | {"data.bin": b"\0\1"})
    repository = Repository(project)
    patched = Patch(repository, file).applied_to(repository.commit_of("migrate-ddp"))
    assert repository.sources(patched).files["a b.py"] == lines("new a B small d last")["a b.py"]
    assert git(project, "show", f"{patched}:data.bin") == "\0\1"


def test_a_patch_fits_within_a_converted_line(project):
    with_branch(project, {"a.py": 'x\ngpus = "0"\ny\n'}, {"a.py": 'x\nnew\ngpus = ddp.visible("0")\ny\n'})
    patch = Patch(Repository(project), patch_of(project, {"a.py": 'x\ngpus = "0,1"\ny\n'}))
    patched = patch.applied_to(git(project, "rev-parse", "migrate-ddp"))
    assert git(project, "show", f"{patched}:a.py") == 'x\nnew\ngpus = ddp.visible("0,1")\ny'


def test_a_patch_of_converted_words_is_refused(project):
    with_branch(project, {"a.py": "a\nb\n"}, {"a.py": "a\nB\n"})
    patch = Patch(Repository(project), patch_of(project, {"a.py": "a\nsmall\n"}))
    with pytest.raises(Refusal, match=r"both change a\.py:2"):
        patch.applied_to(git(project, "rev-parse", "migrate-ddp"))


def test_what_is_no_patch_is_refused(project):
    with_branch(project, {"a.py": "a\n"}, {"a.py": "b\n"})
    result = cli("verify", project, "--patch", project / "a.py")
    assert (result.exit_code, "cannot be applied to HEAD" in result.stderr) == (2, True)


def test_both_sides_run_with_the_patch_and_the_report_names_it(project):
    with_branch(project, {"size": "large\n", "notes": "a\n"}, {"notes": "b\n"})
    file = patch_of(project, {"size": "small\n"})
    before, tip = snapshot(project), git(project, "rev-parse", "migrate-ddp")
    output = cli("verify", project, "--patch", file, "--test", "cat size").stdout
    logs = project.glob(".git/migrate-ddp/migrate-ddp/verify/tests-*.log")
    assert ["small" in log.read_text() for log in logs] == [True, True]
    assert "Both sides had the patch my edits.patch" in output.partition("Left to do")[0]
    assert (snapshot(project), git(project, "rev-parse", "migrate-ddp")) == (before, tip)
