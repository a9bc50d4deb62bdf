"""Code that today's Python and libraries no longer run."""

ORDER = (
    "async-keyword",
    "removed-name",
    "removed-keyword",
    "iterator-next",
    "integer-division",
    "noncontiguous-view",
    "byte-mask",
    "chained-assignment",
    "weights-only",
    "scalar-index",
    "variable-type",
    "volatile",
)
"""The order of the fixes. A rule that is not listed runs after these."""
