"""Stands for TensorBoard: a package whose source the conversion does not see."""

import os


class SummaryWriter:
    def __init__(self, log_dir):
        os.makedirs(log_dir)
        self.log_dir = log_dir

    def add_scalar(self, name, value):
        with open(os.path.join(self.log_dir, "events.txt"), "a") as events:
            print(name, f"{value:.8f}", file=events)
