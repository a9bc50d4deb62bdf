"""Applies fixes with LibCST."""
