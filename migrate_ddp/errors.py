"""The one way in which a command gives up."""


class Refusal(Exception):
    """The tool cannot do its job. The message names the cause, and the exit code is 2."""
