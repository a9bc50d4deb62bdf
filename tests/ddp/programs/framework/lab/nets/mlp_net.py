import torch
from torch import nn


class MLP(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 2))

    def export(self, path):
        torch.save(self.state_dict(), path)
        with open(f"{path}.txt", "a") as notes:
            notes.write("exported\n")
