"""A stand-in, in which only an enabled run has a folder."""

import os


class Run:
    def __init__(self, mode="offline", **identity):
        self.id, self.name, self.config, self.mode = "1", "first", {}, mode

    @property
    def dir(self):
        return "nowhere" if self.mode == "disabled" else "out"


def init(**options):
    run = Run(**options)
    if run.mode != "disabled":
        os.mkdir(run.dir)
    return run
