"""A stand-in for tf.data, whose shuffling depends on the process."""

import os
import random
from types import SimpleNamespace


class Dataset:
    element_spec = None

    def __init__(self, items):
        self.items = list(items)

    def shuffle(self, buffer_size):
        return Dataset(random.Random(os.environ.get("RANK", "0")).sample(self.items, len(self.items)))

    def batch(self, size):
        return Dataset(self.items[k : k + size] for k in range(0, len(self.items), size))

    def __iter__(self):
        return iter(self.items)


data = SimpleNamespace(Dataset=Dataset)
