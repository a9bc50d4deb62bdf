"""Weights that are passed to a wrapper as an argument."""

from collections import OrderedDict

import torch
from classifier import Classifier
from torch import nn


def case_weights_from_the_caller(parallel, x):
    learner = Classifier().cuda()
    model = nn.DataParallel(learner) if parallel else learner
    slow = OrderedDict(learner.head.named_parameters(prefix="head"))
    slopes = torch.autograd.grad(model(x, slow).square().sum(), slow.values(), create_graph=True)
    fast = {name: slow[name] - 0.1 * slope for name, slope in zip(slow, slopes, strict=True)}
    model(x, weights=fast).square().sum().backward()
    return learner.head.weight.grad
