"""One file at a time: its text, notebook cells, syntax, scopes and imports."""
