"""The project index: what an expression holds, the classes, and who calls whom."""
