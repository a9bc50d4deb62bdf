"""Many repositories, one summary."""
