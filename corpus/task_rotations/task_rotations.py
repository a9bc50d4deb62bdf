import torch
from torch import nn


class Rotation(nn.Module):
    def __init__(self, owner, task):
        super().__init__()
        self.owner = [owner]
        self.task = task

    def forward(self, features):
        return features @ self.owner[0].rotations[self.task]


class MultiTask(nn.Module):
    """Learns a rotation of the shared features for each task.

    The backbone and the heads are hidden in lists on purpose: they have an optimizer of their own.
    """

    def __init__(self, backbone, heads, width):
        super().__init__()
        self._backbone = [backbone]
        self.rotations = nn.ParameterList([nn.Parameter(torch.eye(width)) for _ in heads])
        self.heads = [nn.Sequential(Rotation(self, task), head) for task, head in enumerate(heads)]

    def forward(self, inputs):
        self.features = self._backbone[0](inputs)
        self.cut = self.features.detach().requires_grad_()
        return [head(self.cut) for head in self.heads]

    def backward(self, losses):
        sum(losses).backward()
        self.features.backward(self.cut.grad / len(losses))
