"""Sacred imports this, and setuptools no longer has it."""

working_set = []


def resource_filename(package, name):
    return name
