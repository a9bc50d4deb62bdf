"""Runs the project's own code, before and after the rewrite, in the user's interpreter."""
