"""What the rules for hand-written DistributedDataParallel know about its wrappers and ranks."""
