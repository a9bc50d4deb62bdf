"""Code that goes wrong on a replica, or under a wrapper."""

from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = ()
