"""The model that the samples about wrappers share."""

from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)
        self.classes = 2

    def embed(self, x):
        return self.body(x)

    def forward(self, x, weights=None):
        if weights is None:
            return self.head(self.embed(x))
        return F.linear(self.embed(x), weights["head.weight"], weights["head.bias"])


def build(parallel):
    model = Classifier().cuda()
    return nn.DataParallel(model) if parallel else model
