"""Which scripts are converted, and what becomes of each DataParallel."""
