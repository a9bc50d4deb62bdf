"""Where a migration's commits go: onto a new branch, or in place of those that an earlier run made."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import Repository
from migrate_ddp.project import records


@dataclass(frozen=True)
class Build:
    """The commits after `base` up to `last` are the tool's own, made with these command-line options."""

    base: str
    last: str
    options: dict[str, Any]


@dataclass(frozen=True)
class BranchState:
    name: str | None
    commits: Sequence[str]
    tip: str | None


class NewBranch:
    def __init__(self, repository: Repository, name: str) -> None:
        self.repository, self.name = repository, name
        self.base = repository.commit_of("HEAD")

    def require_possible(self) -> None:
        self.repository.require_new_branch(self.name)

    def tip_after(self, last: str) -> str:
        """What the branch will end with, if this is the tool's last commit."""
        return last

    def place(self, commits: Sequence[str], options: dict[str, Any]) -> BranchState:
        if not commits:
            return BranchState(None, (), None)
        self.repository.require_new_branch(self.name)
        self._remember(Build(self.base, commits[-1], options))
        self.repository.move_branch(self.name, "", commits[-1])
        return BranchState(self.name, commits, commits[-1])

    def _remember(self, *builds: Build) -> None:
        file = self.repository.branch_records(self.name) / "builds.json"
        records.write(file, {"builds": [asdict(build) for build in builds]})


class NumberedBranch(NewBranch):
    """Takes the first free one of NAME, NAME-2 and so on, unless one of them holds the same migration."""

    def require_possible(self) -> None:
        self.repository.require_branch_name(self.name)

    def place(self, commits: Sequence[str], options: dict[str, Any]) -> BranchState:
        wanted = self.name
        for number in count(2):
            if not commits or not self.repository.branch_in_the_way(self.name):
                break
            build = build_of(self.repository, self.name)
            if build and build.base == self.base and self._content(build.last) == self._content(commits[-1]):
                same = self.repository.git("rev-list", "--reverse", f"{self.base}..{build.last}").split()
                if self.repository.branch_tip(self.name) == build.last:
                    return BranchState(self.name, same, build.last)
            # A branch called "lab" is in the way of every "lab/ddp-N".
            self.name = f"{wanted if number < 100 else wanted.replace('/', '-')}-{number}"
        return super().place(commits, options)

    def _content(self, last: str) -> str:
        return self.repository.git("rev-list", "--format=%T %B", "--no-commit-header", f"{self.base}..{last}")


class RebuiltBranch(NewBranch):
    """An existing migration. The commits that people added are replayed on the new ones."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.repository, self.name = repository, name
        self._old_tip = repository.commit_of(f"refs/heads/{name}")
        if not (build := build_of(repository, name)):
            raise self._refusal("was not made by migrate-ddp here, or its commits were amended or rebased")
        self.build, self.base = build, build.base
        self._added = repository.git("rev-list", "--reverse", f"{build.last}..{self._old_tip}").split()

    def require_possible(self) -> None:
        if self.repository.git("rev-list", "--merges", f"{self.build.last}..{self._old_tip}"):
            raise self._refusal("has a merge commit, which cannot be replayed")
        for checkout in self.repository.checkouts_of(self.name):
            if checkout.git("status", "--porcelain", "--untracked-files=no"):
                raise Refusal(f"{self.name} is checked out in {checkout.top}. Commit or stash your changes.")

    def tip_after(self, last: str) -> str:
        for commit in self._added:
            try:
                last = self.repository.replayed(commit, onto=last)
            except Refusal as error:
                subject = self.repository.git("show", "--no-patch", "--format=%h (%s)", commit)
                raise self._refusal(
                    f"has your commit {subject}, which conflicts with the decisions"
                ) from error
        return last

    def place(self, commits: Sequence[str], options: dict[str, Any]) -> BranchState:
        self.require_possible()
        last = commits[-1] if commits else self.base
        tip = self.tip_after(last)
        if self.repository.branch_tip(self.name) != self._old_tip:
            raise self._refusal("has changed meanwhile")
        self._remember(Build(self.base, last, options), self.build)
        for checkout in self.repository.checkouts_of(self.name):
            checkout.switch_files(self._old_tip, tip)
        self.repository.move_branch(self.name, self._old_tip, tip)
        return BranchState(None, (), None) if tip == self.base else BranchState(self.name, commits, tip)

    def _refusal(self, cause: str) -> Refusal:
        return Refusal(
            f"the branch {self.name} {cause}, so it is left as it is. Decisions are kept: from the original "
            "branch, build another with `migrate-ddp review --branch NAME`, and cherry-pick your commits."
        )


def latest(repository: Repository, name: str) -> str:
    """Of NAME, NAME-2 and so on, the branch that the tool made last."""
    spares = (it for it in repository.branches() if re.fullmatch(rf"{re.escape(name)}(-\d+)?", it))
    builds = {it: repository.branch_records(it) / "builds.json" for it in spares}
    made = [it for it in builds if builds[it].exists()]
    return max(made, key=lambda it: builds[it].stat().st_mtime_ns, default=name)


def build_of(repository: Repository, name: str) -> Build | None:
    """The part of a branch that the tool made, if that is still as the tool made it."""
    stored = records.read(repository.branch_records(name) / "builds.json").get("builds", ())
    builds = (Build(**fields) for fields in stored)
    contained = ("merge-base", "--is-ancestor")
    return next((it for it in builds if repository.succeeds(*contained, it.last, f"refs/heads/{name}")), None)
