"""What these rules need to know about a job: its wrappers, and what differs between its ranks."""
