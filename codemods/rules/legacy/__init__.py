"""Code that today's Python and torch no longer run."""

from codemods.rules.legacy import async_keyword, scalar_index, variable_type, volatile

RULES = (async_keyword.RULE, scalar_index.RULE, variable_type.RULE, volatile.RULE)
