"""Which training loops can work on one rank's chunk of a batch."""
