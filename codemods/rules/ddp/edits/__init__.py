"""The edits that convert a script, one kind in each module."""
