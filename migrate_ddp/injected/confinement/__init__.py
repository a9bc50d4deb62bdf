"""Uses the Linux kernel to keep a command from changing the user's files and from reaching the network."""
