"""Code that today's Python and libraries no longer run."""

from codemods.rules.legacy import (
    async_keyword,
    byte_mask,
    chained_assignment,
    integer_division,
    iterator_next,
    noncontiguous_view,
    removed_keyword,
    removed_name,
    scalar_index,
    variable_type,
    volatile,
    weights_only,
)

RULES = (
    async_keyword.RULE,
    removed_name.RULE,
    removed_keyword.RULE,
    iterator_next.RULE,
    integer_division.RULE,
    noncontiguous_view.RULE,
    byte_mask.RULE,
    chained_assignment.RULE,
    weights_only.RULE,
    scalar_index.RULE,
    variable_type.RULE,
    volatile.RULE,
)
