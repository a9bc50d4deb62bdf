"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = ()
