"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule
from codemods.rules.ddp import conversion, launch_lines

RULES: tuple[Rule, ...] = (conversion.RULE, launch_lines.RULE)
