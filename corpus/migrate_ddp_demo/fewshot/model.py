from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F


class Smoother(nn.Module):
    """Averages a signal over windows of several widths."""

    def __init__(self, widths=(3, 5)):
        super().__init__()
        self.filters = [torch.ones(1, 1, width).cuda() / width for width in widths]

    def forward(self, signals):
        signals = signals.unsqueeze(1)
        return sum(F.conv1d(signals, kernel, padding="same") for kernel in self.filters).squeeze(1)


class Learner(nn.Module):
    """Takes one gradient step on each task's examples, then answers the task's queries."""

    def __init__(self, length, step_size=0.05):
        super().__init__()
        self.head = nn.Linear(length, 1)
        self.step_size = step_size
        self.start = OrderedDict(self.named_parameters())

    def forward(self, examples, answers, queries):
        predictions = []
        for example, answer, query in zip(examples, answers, queries):
            weight, bias = self.start["head.weight"], self.start["head.bias"]
            loss = F.mse_loss(F.linear(example, weight, bias), answer)
            slopes = torch.autograd.grad(loss, (weight, bias), create_graph=True)
            weight, bias = weight - self.step_size * slopes[0], bias - self.step_size * slopes[1]
            predictions.append(F.linear(query, weight, bias))
        return torch.stack(predictions)


class FewShot(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.smoother = Smoother()
        self.learner = Learner(length)

    def forward(self, examples, answers, queries):
        examples = self.smoother(examples.flatten(0, 1)).view_as(examples)
        queries = self.smoother(queries.flatten(0, 1)).view_as(queries)
        return self.learner(examples, answers, queries)
