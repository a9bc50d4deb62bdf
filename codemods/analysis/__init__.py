"""One index per project: imports, classes, what an expression holds and who calls whom."""
