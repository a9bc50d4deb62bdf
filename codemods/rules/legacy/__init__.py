"""Code that today's Python and libraries no longer run."""

ORDER = (
    "async-keyword",
    "weights-only",  # it may need an import that `removed-name` would drop as unused
    "removed-name",
    "removed-keyword",
    "iterator-next",
    "integer-division",
    "noncontiguous-view",
    "byte-mask",
    "chained-assignment",
    "scalar-index",
    "variable-type",
    "volatile",
)
"""The order of the fixes. A rule that is not listed runs after these."""
