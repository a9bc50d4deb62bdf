"""Builds each changed module class, and runs it on one device and on a replica. It needs no data."""
