"""The user's git repository: commits, branches, patches and pull requests."""
