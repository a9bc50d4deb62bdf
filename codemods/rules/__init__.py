"""Every rule, in the order in which fixes are applied."""

from collections.abc import Iterable

from codemods.options import Options
from codemods.rules import ddp, legacy, replication
from codemods.rules.base import Rule

RULES: dict[str, Rule] = {rule.name: rule for rule in (*legacy.RULES, *replication.RULES, *ddp.RULES)}


def named(names: Iterable[str]) -> set[str]:
    """The rules that these rule or group names stand for. Raises ValueError on an unknown name."""
    found: set[str] = set()
    for name in names:
        matches = {rule.name for rule in RULES.values() if name in (rule.name, rule.group)}
        if not matches:
            raise ValueError(f"{name!r} is neither a rule nor a group; `migrate-ddp rules` lists them")
        found |= matches
    return found


def enabled(options: Options) -> list[Rule]:
    chosen = named(options.select or RULES) - named(options.ignore)
    return [rule for rule in RULES.values() if rule.name in chosen]
