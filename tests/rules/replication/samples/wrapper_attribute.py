"""Attributes of a model that are read from its wrapper."""

from classifier import Classifier
from torch import nn


class Trainer:
    def __init__(self, parallel):
        self.model = Classifier().cuda()
        if parallel:
            self.model = nn.DataParallel(self.model)

    def features(self, x):
        return self.model.embed(x) * self.model.classes


def case_attributes(parallel, x):
    return Trainer(parallel).features(x)


def case_indexing(parallel, x):
    stack = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).cuda()
    if parallel:
        stack = nn.DataParallel(stack)
    return stack[0](x)
