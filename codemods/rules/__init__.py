"""The registry of rules. Each module directly in `legacy/`, `replication/` and `ddp/` defines one `RULE`."""

from collections.abc import Iterable
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

from codemods.options import Options
from codemods.rules import ddp, legacy, replication
from codemods.rules.base import Rule


def _rules_in(group: ModuleType) -> list[Rule]:
    """The rules of a group: first those in its `ORDER`, then the others by name."""
    modules = (it.name for it in iter_modules(group.__path__) if not it.ispkg)
    rules = (import_module(f"{group.__name__}.{name}").RULE for name in modules)
    by_name = {rule.name: rule for rule in rules}
    return [by_name[name] for name in dict.fromkeys([*group.ORDER, *sorted(by_name)])]


RULES = {rule.name: rule for group in (legacy, replication, ddp) for rule in _rules_in(group)}
"""Every rule by its name, in the order in which fixes are applied."""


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
