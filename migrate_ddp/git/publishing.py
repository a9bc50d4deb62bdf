"""Pushes a migration's branch, and opens a pull request for it through the user's `gh`."""

import json
import shutil
import subprocess
from pathlib import Path

from migrate_ddp.errors import Refusal
from migrate_ddp.git import command as git_command
from migrate_ddp.git.repository import Repository


def require_gh() -> None:
    if not shutil.which("gh"):
        raise Refusal("--pr needs GitHub's command-line tool, gh. --push works without it.")


class Publisher:
    """Pushes a branch, and optionally opens a pull request.

    The constructor checks the remote and `gh`, so that a user learns of a problem before a long verification.
    """

    def __init__(self, repository: Repository, pull_request: bool, url: str | None = None) -> None:
        if pull_request:
            require_gh()
        self._repository, self._pull_request = repository, pull_request
        self._current = repository.git("branch", "--show-current")
        self._remote = url or self._choose_remote()
        self._url = git_command.without_credentials(
            url or repository.git("remote", "get-url", "--push", "--", self._remote)
        )

    def share(self, report_folder: Path, rebuilt: bool = False) -> str:
        """Pushes the branch of a stored report, and returns a line that says where it went."""
        report = json.loads((report_folder / "report.json").read_bytes())
        if not (branch := report["branch"]):
            return "There is no branch to push."
        # With these flags git overwrites only commits that the local branch once had, never a colleague's.
        force = ("--force-with-lease", "--force-if-includes") if rebuilt else ()
        only_this = ("--no-follow-tags", "--recurse-submodules=no")
        name = f"refs/heads/{branch}"
        try:
            # The user's pre-push hook may upload LFS files, or enforce a policy.
            arguments = ("push", "--quiet", *only_this, *force, "--", self._remote, f"{name}:{name}")
            git_command.run(self._repository.top, *arguments, as_the_user=True)
        except Refusal as error:
            raise Refusal(f"the branch {branch} was made, but not pushed: {error}") from error
        if not self._pull_request:
            return f"Pushed {branch} to {self._url}"
        summary = (report_folder / "report.md").read_text(encoding="utf-8")
        title, _, body = summary.removeprefix("# ").partition("\n\n")
        if moved := self._repository.branch_tip(branch) != report["commit"]:
            body = f"The branch has changed since this report, which is about {report['commit']}.\n\n{body}"
        url = self._open_pull_request(branch, title, body, draft=moved or report["needs_a_hand"])
        return f"Pull request: {url}"

    def _choose_remote(self) -> str:
        remotes = self._repository.git("remote").splitlines()
        keys = (f"branch.{self._current}.pushRemote", "remote.pushDefault", f"branch.{self._current}.remote")
        preferred = [*(self._repository.git("config", "--default=", key) for key in keys), "origin"]
        if len(remotes) == 1:
            return remotes[0]
        if chosen := next((name for name in preferred if name in remotes), None):
            return chosen
        cause = (
            "has several remotes; choose with `git config remote.pushDefault`" if remotes else "has no remote"
        )
        raise Refusal(f"cannot push: {self._repository.top} {cause}")

    def _open_pull_request(self, branch: str, title: str, body: str, draft: bool) -> str:
        # gh also lists the pull requests of forks that have a branch of this name.
        listed = self._gh("list", f"--head={branch}", "--state=open", "--json=url,isCrossRepository")
        if opened := [it for it in json.loads(listed) if not it["isCrossRepository"]]:
            url: str = opened[0]["url"]
            # A comment, because the description may have been edited since.
            self._gh("comment", url, "--body-file=-", stdin=body)
            return url
        options = [f"--head={branch}", f"--title={title}", "--body-file=-"]
        if self._current not in ("", branch):
            options.append(f"--base={self._current}")
        if draft:
            options.append("--draft")
        return self._gh("create", *options, stdin=body).strip().rpartition("\n")[2]

    def _gh(self, *arguments: str, stdin: str = "") -> str:
        done = subprocess.run(
            ["gh", "pr", *arguments, f"--repo={self._url}"],
            cwd=self._repository.top,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            cause = git_command.without_credentials(done.stderr).strip()
            raise Refusal(f"the branch was pushed, but `gh pr {arguments[0]}` failed: {cause}")
        return done.stdout
