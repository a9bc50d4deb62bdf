"""Reading and writing the shell commands that start a script."""
