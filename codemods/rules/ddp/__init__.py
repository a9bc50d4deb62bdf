"""The conversion to DistributedDataParallel, and faults in code that uses it already."""

ORDER = (
    "data-parallel",
    "single-gpu",
    "caught-error",
    "launch-line",
    "sharded-step",
    "reduced-loss",
    "partial-batch",
    "missing-set-epoch",
    "one-rank-call",
    "one-rank-stop",
    "replaced-parameter",
)
"""The order of the fixes. A rule that is not listed runs after these."""
