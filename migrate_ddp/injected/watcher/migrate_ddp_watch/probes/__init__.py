"""Builds module classes with recorded or guessed arguments, and runs them on one device and as a replica."""
