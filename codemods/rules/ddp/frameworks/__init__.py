"""What a script takes from other packages: launchers, run managers, trainers and data streams."""
