import torch
from torch import nn
from torch.nn import functional as F


class FilterBank(nn.Module):
    """Splits a signal into a smooth band and a detail band, with two filters or with one stacked filter."""

    def __init__(self, stacked=False):
        super().__init__()
        smooth, detail = torch.tensor([[[0.5, 0.5]]]), torch.tensor([[[0.5, -0.5]]])
        self.stacked = stacked
        if stacked:
            self.taps = nn.Parameter(torch.cat([smooth, detail]), requires_grad=False)
        else:
            self.smooth = nn.Parameter(smooth, requires_grad=False)
            self.detail = nn.Parameter(detail, requires_grad=False)
            self.taps = (self.smooth, self.detail)

    def forward(self, signal):
        if self.stacked:
            return F.conv1d(signal, self.taps, stride=2)
        return torch.cat([F.conv1d(signal, taps, stride=2) for taps in self.taps], dim=1)
