"""What several replication rules share, or what would crowd one."""
