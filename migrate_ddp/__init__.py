"""The application: command line, git, verification and reports."""
