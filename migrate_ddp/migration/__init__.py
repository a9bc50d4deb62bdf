"""A migration from start to end: drafts, their verification, review and the report."""
