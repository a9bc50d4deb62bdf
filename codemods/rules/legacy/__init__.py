"""Code that today's Python and torch no longer run."""

from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = ()
