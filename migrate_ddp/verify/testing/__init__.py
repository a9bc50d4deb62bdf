"""Runs the project's own tests before and after the rewrite, and compares the results."""
