from collections import OrderedDict

from torch import nn


class Pyramid(nn.Module):
    """Refines features level by level, and reads a depth off each level."""

    def __init__(self, levels=2, width=4):
        super().__init__()
        self.levels = levels
        self.table = OrderedDict()
        for level in range(levels):
            self.table[("refine", level)] = nn.Linear(width, width)
            self.table[("depth", level)] = nn.Linear(width, 1)
        self.layers = nn.ModuleList(list(self.table.values()))

    def forward(self, features):
        depths = []
        for level in range(self.levels):
            features = self.table[("refine", level)](features).relu()
            depths.append(self.table[("depth", level)](features))
        return depths
