"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule
from codemods.rules.ddp import conversion, launch_line, partial_batch, sharding

RULES: tuple[Rule, ...] = (conversion.RULE, launch_line.RULE, sharding.RULE, partial_batch.RULE)
