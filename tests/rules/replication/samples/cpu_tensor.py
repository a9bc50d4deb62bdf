"""Tensors that `forward` creates on the CPU, or takes from a global."""

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import Module
from torch.nn import functional as F

WINDOW = torch.hann_window(4)


class CaseMadeOnCpu(nn.Module):
    def forward(self, x):
        rows, _ = x.shape
        padding = torch.zeros(rows, 1)
        return torch.cat((padding, x), 1)


class CaseMadeFromNumpy(nn.Module):
    def forward(self, x):
        weights = torch.from_numpy(np.linspace(0, 1, 4)).float()
        return x * weights + torch.FloatTensor([1, 2, 3, 4])


def causal_mask(size):
    return torch.ones(size, size).tril()


class CaseMadeInHelper(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return x @ (self.weight * causal_mask(4))


class CaseAccumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))

    def forward(self, x):
        total = torch.zeros(x.size(0), 2)
        for head in self.heads:
            total += head(x)
        return total


class CaseFilledAndReturned(nn.Module):
    def forward(self, x):
        result = torch.empty(x.shape)
        for row in range(len(x)):
            result[row] = x[row].flip(0)
        return result


class CaseGlobalTensor(nn.Module):
    TAPER = torch.linspace(0, 1, 4)

    def forward(self, x):
        return x * WINDOW * self.TAPER


def doubled(values):
    return values * 2


class CaseSameHelperOnBothSides(nn.Module):
    def forward(self, x):
        return doubled(torch.ones(4)) + doubled(x)


class CaseDeviceTakenFromAHostTensor(nn.Module):
    def forward(self, x):
        steps = torch.arange(4)
        return x + steps * torch.ones(4, device=steps.device)


class CaseUnderItsKey(nn.Module):
    def forward(self, x):
        parts = {"gain": torch.ones(4), "name": "plain"}
        return x * parts["gain"]


class CaseZippedWithTheInput(nn.Module):
    def forward(self, x):
        gains = [torch.ones(4), torch.full((4,), 2.0)]
        return sum(part * gain for part, gain in zip([x, -x], gains, strict=True))


class CasePairedWithTheInput(nn.Module):
    def forward(self, x):
        pair = [torch.ones(4), x]
        return pair[0] * pair[1]


class CaseFallbackForTheInput(nn.Module):
    def forward(self, x):
        ones = torch.ones(4)
        rows = ones
        if x is not None:
            rows = x
        return rows * ones


class CaseMadeBeforeItsPartner(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        positions = torch.arange(4)
        hidden = F.linear(x, self.weight)
        return hidden.view(-1, 4) + positions


class CasePartnerMayBeUnset(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        if self.bias is None:
            hidden = x * 2
        positions = torch.arange(4)
        if self.bias is None:
            return hidden.float() + positions
        return x + torch.ones(4)


class CasePartnerIsMadeInALoop(nn.Module):
    def forward(self, x):
        rows = []
        for scale in (1, 2):
            positions = torch.arange(4)
            hidden = x * scale
            rows.append(hidden.float() + positions)
        return sum(rows)


class CasePartnerIsDeleted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        parts = [x.float(), -x]
        del x
        return parts[0] + torch.arange(4)


class CasePartnerMayBeNone(nn.Module):
    def forward(self, x, mask=None):
        positions = torch.arange(4)
        if mask is not None:
            return mask.float() + positions
        return x + torch.ones(4)


class CasePartnerMayBeNoneAfterAReturn(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, mask=None):
        positions = torch.arange(4)
        if mask is None:
            return F.linear(x, self.weight) + torch.ones(4)
        return mask.float() + positions


class CasePartnerIsOnlyGivenInOneMode(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.supervised = False

    def forward(self, x, target=None):
        gain = torch.linspace(1, 2, 4)
        if self.supervised:
            return target.float() * gain
        return x * torch.ones(4)


class Masked(nn.Linear):
    def forward(self, x, lengths):
        mask = torch.arange(4)[None] < lengths[:, None]
        return super().forward(x) * mask.to(x.device)


class CaseMaskIsMadeWhereTheLengthsAre(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = Masked(4, 4)

    def forward(self, x):
        lengths = (x > 0).sum(1)
        return self.masked(x, lengths) + self.masked(x, lengths.cpu())


class CaseLegacyType(Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 3, batch_first=True)

    def init_hidden(self, n):
        return (Variable(torch.zeros(1, n, 3)), Variable(torch.zeros(1, n, 3)))

    def forward(self, x):
        out, _ = self.rnn(x[:, None], self.init_hidden(x.size(0)))
        return out[:, 0]


class CaseOneHot(Module):
    def forward(self, x):
        y = x.argmax(1, keepdim=True)
        hot = torch.zeros(x.size()).scatter_(1, y, 1)
        return x * hot


class CaseWhere(Module):
    def forward(self, input):
        return torch.where(input > 0, input, torch.zeros(input.shape))


class CaseMesh(Module):
    def forward(self, x):
        gy, gx = torch.meshgrid(torch.arange(len(x)).float(), torch.linspace(0, 1, 4), indexing="ij")
        return x + gx + 0 * gy


class CaseTensorOfData(Module):
    def __init__(self):
        super().__init__()
        self.mean = [0.1, 0.2, 0.3, 0.4]

    def forward(self, x):
        return x - torch.tensor(self.mean)
