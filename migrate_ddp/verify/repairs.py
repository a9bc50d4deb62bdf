"""Commits of the original with the fixes that let it run, for when it crashes without them."""

from dataclasses import replace
from itertools import takewhile

from migrate_ddp.project import analysis
from migrate_ddp.verify.rule_commits import rules_behind
from migrate_ddp.verify.sandbox import Sandbox


def with_legacy_fixes(sandbox: Sandbox, base: str, branch: str) -> str:
    """The branch's own commits come first, since they hold the unsafe fixes that the user accepted."""
    repository = sandbox.repository
    rules = rules_behind(repository, base, branch)
    commits = repository.commits(base, branch)
    leading = list(takewhile(lambda commit: commit in rules and rules[commit].group == "legacy", commits))
    return with_safe_fixes(sandbox, leading[-1] if leading else base, ("legacy",))


def with_safe_fixes(sandbox: Sandbox, commit: str, groups: tuple[str, ...]) -> str:
    """Returns `commit` itself if there is nothing to fix."""
    repository, settings = sandbox.repository, replace(sandbox.settings, select=groups, unsafe_fixes=False)
    changes = analysis.rewrite(repository.sources(commit), settings, sandbox.interpreter).changes
    return repository.commit(commit, changes, "Repair the original\n") if changes else commit
