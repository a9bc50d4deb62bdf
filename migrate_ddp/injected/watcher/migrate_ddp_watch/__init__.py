"""What runs inside the user's interpreter during verification: standard library and torch only."""
