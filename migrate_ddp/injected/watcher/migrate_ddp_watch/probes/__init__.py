"""Probes module classes, in the copy of one commit."""
