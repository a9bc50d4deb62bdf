"""Puts a migration's commits on a branch: a new one, or one that an earlier run built."""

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
    """One run's commits, `base..last`, and the command-line options of that run."""

    base: str
    last: str
    options: dict[str, Any]


@dataclass(frozen=True)
class BranchState:
    """A branch after `place`. It has no name or tip if the migration changed nothing."""

    name: str | None
    commits: Sequence[str]
    tip: str | None


class NewBranch:
    """Creates the branch `name`, and refuses if it exists."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.repository, self.name = repository, name
        self.base = repository.commit_of("HEAD")

    def require_possible(self) -> None:
        """Raises `Refusal` early if `place` would."""
        self.repository.require_new_branch(self.name)

    def tip_after(self, last: str) -> str:
        """Returns the tip that the branch will have if `last` is the migration's last commit."""
        return last

    def place(self, commits: Sequence[str], options: dict[str, Any]) -> BranchState:
        """Points the branch at `commits`, and stores `options` for a later `review`."""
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
    """Uses the first free name of NAME, NAME-2, ..., or reuses one that holds the same commits."""

    def require_possible(self) -> None:
        self.repository.require_branch_name(self.name)

    def place(self, commits: Sequence[str], options: dict[str, Any]) -> BranchState:
        wanted = self.name
        for number in count(2):
            if not commits or not self.repository.branch_in_the_way(self.name):
                break
            build = build_of(self.repository, self.name)
            if (
                build
                and build.base == self.base
                and self._trees_and_messages(build.last) == self._trees_and_messages(commits[-1])
            ):
                same = self.repository.commits(self.base, build.last)
                if self.repository.branch_tip(self.name) == build.last:
                    return BranchState(self.name, same, build.last)
            # A branch "lab" blocks every "lab/ddp-N", so in the end try "lab-ddp-N".
            self.name = f"{wanted if number < 100 else wanted.replace('/', '-')}-{number}"
        return super().place(commits, options)

    def _trees_and_messages(self, last: str) -> str:
        return self.repository.git("rev-list", "--format=%T %B", "--no-commit-header", f"{self.base}..{last}")


class RebuiltBranch(NewBranch):
    """Replaces the migration's commits on a branch, and cherry-picks the user's on top."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.repository, self.name = repository, name
        self._old_tip = repository.commit_of(f"refs/heads/{name}")
        if not (build := build_of(repository, name)):
            raise self._refusal("was not made by migrate-ddp here, or its commits were amended or rebased")
        self.build, self.base = build, build.base
        self._added = repository.commits(build.last, self._old_tip)

    def require_possible(self) -> None:
        if self.repository.git("rev-list", "--merges", f"{self.build.last}..{self._old_tip}"):
            raise self._refusal("has a merge commit, which cannot be cherry-picked")
        for checkout in self.repository.checkouts_of(self.name):
            if checkout.git("status", "--porcelain", "--untracked-files=no"):
                raise Refusal(f"{self.name} is checked out in {checkout.top}. Commit or stash your changes.")

    def tip_after(self, last: str) -> str:
        for commit in self._added:
            try:
                last = self.repository.cherry_pick(commit, onto=last)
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
    """Returns whichever of the branches NAME, NAME-2, ... was built last."""
    numbered = (it for it in repository.branches() if re.fullmatch(rf"{re.escape(name)}(-\d+)?", it))
    builds = {it: repository.branch_records(it) / "builds.json" for it in numbered}
    made = [it for it in builds if builds[it].exists()]
    return max(made, key=lambda it: builds[it].stat().st_mtime_ns, default=name)


def build_of(repository: Repository, name: str) -> Build | None:
    """Returns the build that the branch contains, or None if it was amended, rebased or never built."""
    stored = records.read(repository.branch_records(name) / "builds.json").get("builds", ())
    builds = (Build(**fields) for fields in stored)
    return next((it for it in builds if repository.is_ancestor(it.last, f"refs/heads/{name}")), None)
