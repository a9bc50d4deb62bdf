"""Follows values through the code, for the rules on changed behaviour."""
