"""Which rule made each commit of a branch."""

from codemods.rules import RULES
from codemods.rules.base import Rule
from migrate_ddp.git.repository import Repository


def rules_behind(repository: Repository, base: str, commit: str) -> dict[str, Rule]:
    """Maps each commit to the rule in its trailer, the oldest first. The user's commits have none."""
    form = "--format=%H %(trailers:key=Migrate-DDP-Rule,valueonly,separator=%x20)"
    rows = repository.git("log", "--reverse", "--no-show-signature", form, f"{base}..{commit}").splitlines()
    pairs = (row.partition(" ")[::2] for row in rows)
    return {made: RULES[name] for made, name in pairs if name in RULES}
