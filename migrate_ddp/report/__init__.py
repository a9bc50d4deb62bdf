"""The result of a migration, and the ways to show it."""
