"""Imports each changed module and starts each converted script, before and after."""
