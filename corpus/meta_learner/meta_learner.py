from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F


class MetaLearner(nn.Module):
    """Adapts a classifier to each episode in the batch, then classifies the episode's queries."""

    def __init__(self, features=4, classes=3):
        super().__init__()
        self.classifier = nn.Linear(features, classes)

    def classify(self, inputs, params):
        return F.linear(inputs, params["classifier.weight"], params["classifier.bias"])

    def adapt(self, inputs, labels, params):
        loss = F.cross_entropy(self.classify(inputs, params), labels)
        slopes = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        return {name: params[name] - 0.1 * slope for name, slope in zip(params, slopes, strict=True)}

    def forward(self, shots, labels, queries):
        params = OrderedDict(self.named_parameters())
        logits = []
        for episode in range(len(shots)):
            adapted = self.adapt(shots[episode], labels[episode], params)
            logits.append(self.classify(queries[episode], adapted))
        return torch.stack(logits)
