"""The user's project: its files, settings and interpreter, and running the codemods on it."""
