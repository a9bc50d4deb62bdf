"""Faults in code that uses DistributedDataParallel already. These rules only report."""

from codemods.rules.ddp.handwritten import missing_set_epoch, one_rank_call, one_rank_stop, replaced_parameter

RULES = (missing_set_epoch.RULE, one_rank_call.RULE, one_rank_stop.RULE, replaced_parameter.RULE)
