"""Has the Linux kernel keep a command from changing the user's files and from reaching the network."""
