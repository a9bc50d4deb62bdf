"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule
from codemods.rules.ddp import conversion, launch_lines, partial_batch, sharding

RULES: tuple[Rule, ...] = (conversion.RULE, launch_lines.RULE, sharding.RULE, partial_batch.RULE)
