"""What runs in the user's interpreter, on Python 3.8 and its standard library."""
