"""Finds a command that trains, for when no `--run` is given."""
