"""`--push` to a bare repository, and `--pr` through a stand-in for gh."""

import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from codemods.results import Problem
from migrate_ddp.git.command import without_credentials
from migrate_ddp.report import markdown
from migrate_ddp.results import Report, Verification
from tests.app.helpers import BROKEN, FIXED, cli, commit, git, write
from tests.app.lab import UNSAFE, on_branch, program, stand_in_gh, with_remote


def test_only_the_branch_is_pushed_and_only_when_asked(project):
    remote = with_remote(commit(project, {"loss.py": BROKEN}))
    git(project, "config", "push.followTags", "true")
    git(project, "tag", "-m", "Private", "v1")
    cli("migrate", project, "--no-verify", "--branch", "kept-here")
    assert cli("migrate", project, "--no-verify", "--push").exit_code == 0
    assert git(remote, "for-each-ref", "--format=%(refname:short)").split() == ["main", "migrate-ddp"]
    assert on_branch(remote, "loss.py") == FIXED


def test_a_push_overwrites_nothing(project):
    remote = with_remote(commit(project, {"loss.py": BROKEN}))
    git(commit(project, {"theirs.txt": "theirs"}), "push", "origin", "main:migrate-ddp")
    git(project, "reset", "--hard", "HEAD^")
    result = cli("migrate", project, "--no-verify", "--push")
    assert (result.exit_code, "was made, but not pushed" in result.stderr) == (2, True)
    assert (on_branch(remote, "theirs.txt"), on_branch(project, "loss.py")) == ("theirs", FIXED)


def test_the_pre_push_hook_is_obeyed(project):
    remote = with_remote(commit(project, {"loss.py": BROKEN}))
    (write(project, {".git/hooks/pre-push": "#!/bin/sh\nexit 1\n"}) / ".git/hooks/pre-push").chmod(0o755)
    assert cli("migrate", project, "--no-verify", "--push").exit_code == 2
    assert git(remote, "branch") == "* main"


@pytest.mark.parametrize(("option", "cause"), [("--push", "has no remote"), ("--pr", "needs GitHub's")])
def test_what_is_sure_to_fail_is_refused_before_the_work(project, tmp_path, monkeypatch, option, cause):
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("migrate", commit(project, {"loss.py": BROKEN}), option)
    assert (result.exit_code, cause in result.stderr, git(project, "branch")) == (2, True, "* main")


@pytest.mark.parametrize(("files", "draft"), [({}, False), ({"net.py": UNSAFE}, True)])
def test_a_pull_request_gets_the_summary(project, tmp_path, monkeypatch, files, draft):
    calls, remote = (
        stand_in_gh(tmp_path, monkeypatch),
        with_remote(commit(project, {"loss.py": BROKEN} | files)),
    )
    result = cli("migrate", project, "--no-verify", "--pr")
    assert "Pull request: https://example.invalid/pull/1" in result.stderr
    assert on_branch(remote, "loss.py") == FIXED
    arguments, body = calls()[-1].values()
    assert {"create", "--head=migrate-ddp", "--base=main", f"--repo={remote}"} < set(arguments)
    assert ("--draft" in arguments, "- [ ] `net.py:" in body) == (draft, draft)
    assert body.startswith("Verification: **not verified**. migrate-ddp fixed 1 finding in 1 file.")
    assert str(tmp_path) not in body


def test_a_failure_of_gh_is_passed_on(project, tmp_path, monkeypatch):
    program(tmp_path, monkeypatch, "gh", "#!/bin/sh\necho 'run gh auth login' >&2; exit 4\n")
    with_remote(commit(project, {"loss.py": BROKEN}))
    result = cli("migrate", project, "--no-verify", "--pr")
    assert (result.exit_code, "gh auth login" in result.stderr) == (2, True)


def test_markdown_keeps_text_as_text_and_fits_a_pull_request():
    text = "<img src=x> [a](b) **b** @name #12 ``` `<b>` ` \n# heading"
    report = Report(
        "", "base", None, None, (), (), (Problem("a`<i>.py", 1, text),), (), Verification(()), (), ""
    )
    page = MarkdownIt().render(markdown.render(report))
    assert not any(markup in page for markup in ("<img", "<a ", "<strong>", "<b>", "<i>", "@name", "#12"))
    assert page.count("<h1>") == 1
    long = markdown.render(replace(report, problems=report.problems * 5000))
    assert len(long) < 65_536
    assert "more are in the HTML report" in long


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:secret@host/a.git", "https://host/a.git"),
        ("https://secret@host:8443/a", "https://host:8443/a"),
        ("https://user:se/c@ret@host/a", "https://host/a"),
        ("https://host/a.git?private_token=secret", "https://host/a.git"),
        ("ssh://user:secret@host/a", "ssh://host/a"),
        *(
            (url, url)
            for url in ("ssh://git@host:22/a", "git@host:a/b", "https://host:80/@a", "file:///a@b/c")
        ),
    ],
)
def test_credentials_are_taken_out_of_urls(url, shown):
    assert without_credentials(f"fatal: '{url}' failed") == f"fatal: '{shown}' failed"
