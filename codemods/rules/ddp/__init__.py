"""The conversion to DistributedDataParallel, and faults in code that uses it already."""

from codemods.rules.base import Rule
from codemods.rules.ddp import (
    caught_error,
    data_parallel,
    launch_line,
    missing_set_epoch,
    one_rank_call,
    one_rank_stop,
    partial_batch,
    reduced_loss,
    replaced_parameter,
    sharded_step,
    single_gpu,
)

RULES: tuple[Rule, ...] = (
    data_parallel.RULE,
    single_gpu.RULE,
    caught_error.RULE,
    launch_line.RULE,
    sharded_step.RULE,
    reduced_loss.RULE,
    partial_batch.RULE,
    missing_set_epoch.RULE,
    one_rank_call.RULE,
    one_rank_stop.RULE,
    replaced_parameter.RULE,
)
