"""The conversion from DataParallel to DistributedDataParallel."""

from codemods.rules.base import Rule
from codemods.rules.ddp import (
    caught_error,
    conversion,
    handwritten,
    launch_line,
    partial_batch,
    reduced_loss,
    sharding,
)
from codemods.rules.ddp.single_gpu import rule as single_gpu

RULES: tuple[Rule, ...] = (
    conversion.RULE,
    single_gpu.RULE,
    caught_error.RULE,
    launch_line.RULE,
    sharding.RULE,
    reduced_loss.RULE,
    partial_batch.RULE,
    *handwritten.RULES,
)
