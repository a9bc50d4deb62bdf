"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule
from codemods.rules.ddp import conversion, launch_lines, partial_batch, sharding
from codemods.rules.ddp.single_gpu import rule as single_gpu

RULES: tuple[Rule, ...] = (
    conversion.RULE,
    single_gpu.RULE,
    launch_lines.RULE,
    sharding.RULE,
    partial_batch.RULE,
)
