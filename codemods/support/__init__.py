"""The code that is copied into users' repositories: standard library and torch only, Python 3.8+."""
