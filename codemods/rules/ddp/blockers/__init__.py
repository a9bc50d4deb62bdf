"""What keeps a script from being converted."""
