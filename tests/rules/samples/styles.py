"""The same faults, written in other ways."""

import collections
import copy
import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, from_numpy, nn, zeros
from torch.autograd import Variable
from torch.nn import Module, Parameter
from torch.utils.checkpoint import checkpoint


def gauss(n, s):
    g = torch.Tensor([math.exp(-((i - n // 2) ** 2) / s) for i in range(n)])
    return g / g.sum()


def make_bank(n):
    for i in range(n):
        yield torch.ones(4) * i


def prep(h):
    h = np.array(h[::-1]).ravel()
    return torch.tensor(h, dtype=torch.get_default_dtype()).reshape(1, -1), torch.tensor(-h).float()


class CaseGenerator(Module):
    def __init__(self):
        super().__init__()
        self.bank = list(make_bank(3))

    def forward(self, x):
        return x + self.bank[2]


class CaseSsimWindow(Module):
    def __init__(self):
        super().__init__()
        w = gauss(3, 1.5).unsqueeze(1)
        self.window = Variable(w.mm(w.t()).float().unsqueeze(0).unsqueeze(0).contiguous())

    def forward(self, x):
        return _filter(x[:, None, None].expand(-1, 1, 4, 4), self.window).flatten(1)


def _filter(img, window):
    return F.conv2d(img, window, padding=1)


class CasePrep(Module):
    def __init__(self):
        super().__init__()
        self.filts = prep([1.0, 2.0, 3.0, 4.0])

    def forward(self, x):
        lo, hi = self.filts
        return x * lo + hi


class CaseAnnotatedList(Module):
    masks: list[Tensor]

    def __init__(self):
        super().__init__()
        self.masks: list[Tensor] = []
        i = 0
        while i < 2:
            self.masks += [zeros(4).bernoulli_(0.5).bool()]
            i += 1

    def forward(self, x):
        for m in reversed(self.masks):
            x = x.masked_fill(m, 0.0)
        return x


class CaseListTimes(Module):
    def __init__(self):
        super().__init__()
        self.b = [None] * 2
        for i in range(2):
            self.b[i] = from_numpy(np.ones(4, "f"))

    def forward(self, x):
        return functools.reduce(torch.add, self.b, x)


class CaseDictZip(Module):
    def __init__(self):
        super().__init__()
        self.t = dict(zip("ab", torch.randn(2, 4), strict=False))

    def forward(self, x):
        return sum([x * self.t[k] for k in self.t])


class CaseSplit(Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.randn(8, 4).chunk(2)

    def forward(self, x):
        return x @ self.parts[0] @ self.parts[1]


class CaseUnbindList(Module):
    def __init__(self):
        super().__init__()
        self.rows = list(torch.eye(4))

    def forward(self, x):
        return torch.stack([x.mv(r) for r in self.rows], 1)


@dataclass
class Stats:
    mean: Tensor
    std: Tensor


class CaseDataclass(Module):
    def __init__(self):
        super().__init__()
        self.stats = Stats(torch.zeros(4), torch.ones(4))

    def forward(self, x):
        return (x - self.stats.mean) / self.stats.std


class CaseDistribution(Module):
    def __init__(self):
        super().__init__()
        self.prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))

    def forward(self, x):
        return self.prior.log_prob(x)


class Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        return x * k

    @staticmethod
    def backward(ctx, g):
        return g, None


class CaseAutogradFunction(Module):
    def __init__(self):
        super().__init__()
        self.k = torch.ones(4)

    def forward(self, x):
        return Blur.apply(x, self.k)


class CasePositional(Module):
    def __init__(self):
        super().__init__()
        pe = torch.zeros(10, 4)
        pe[:, 0::2] = torch.sin(torch.arange(10).float()[:, None])
        self.pe = pe.unsqueeze(0)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        x = x.unsqueeze(1)
        x = x + Variable(self.pe[:, : x.size(1)], requires_grad=False)
        return self.drop(x)


class CaseLossWeight(Module):
    def __init__(self):
        super().__init__()
        self.w = torch.FloatTensor([1, 2, 3, 4])

    def forward(self, x):
        return F.cross_entropy(x, x.argmax(1), weight=self.w, reduction="none")


class CaseTupleProperty(Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Parameter(torch.rand(4)), Parameter(torch.rand(4))
        self._ab = self.a, self.b

    @property
    def ab(self):
        return self._ab

    def forward(self, x):
        a, b = self.ab
        return a * x + b


class CaseNestedLayers(Module):
    def __init__(self):
        super().__init__()
        self.stages = []
        for i in range(2):
            row = []
            for j in range(2):
                m = nn.Linear(4, 4)
                self.add_module(f"layer{i}_{j}", m)
                row.append(m)
            self.stages.append(row)

    def forward(self, x):
        for row in self.stages:
            for m in row:
                x = m(x)
        return x


class CaseChain(Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.enc, self.dec = [self.a], (self.b,)

    def forward(self, x):
        for m in itertools.chain(self.enc, self.dec):
            x = m(x)
        return x


class CaseCheckpointed(Module):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(4, 4) for _ in range(2)]
        for i, b in enumerate(self.blocks):
            self.add_module(str(i), b)

    def forward(self, x):
        for b in self.blocks:
            x = checkpoint(b, x, use_reentrant=False)
        return x


class CaseReduceLayers(Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4), nn.Tanh()]
        self.seq = nn.Sequential(*self.layers)

    def forward(self, x):
        return functools.reduce(lambda h, f: f(h), self.layers, x)


class CaseAliasWeightOnly(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.lookup = {"fc": self.fc}

    def forward(self, x):
        return x @ self.lookup["fc"].weight


class CasePartialMethod(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.run = functools.partial(self._run, scale=2)

    def _run(self, x, scale):
        return self.fc(x) * scale

    def forward(self, x):
        return self.run(x)


class CaseGetattrMethod(Module):
    def __init__(self, mode="one"):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.fn = getattr(self, "forward_" + mode)

    def forward_one(self, x):
        return self.fc(x)

    def forward(self, x):
        return self.fn(x)


class CaseLambdaTensor(Module):
    def __init__(self):
        super().__init__()
        mean = torch.rand(4)
        self.norm = lambda x: x - mean

    def forward(self, x):
        return self.norm(x)


class CaseLambdaList(Module):
    def __init__(self):
        super().__init__()
        self.fcs = nn.ModuleList([nn.Linear(4, 4) for _ in range(2)])
        self.ops = [lambda x, m=m: m(x).relu() for m in self.fcs]

    def forward(self, x):
        for op in self.ops:
            x = op(x)
        return x


class Net(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def weights(self):
        return collections.OrderedDict(self.named_parameters())

    def forward(self, x, w=None):
        w = w or self.weights()
        return F.linear(x, w["fc.weight"], w["fc.bias"])


class CaseMamlHelperCached(Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.theta = self.net.weights()

    def forward(self, x):
        return self.net(x, self.theta)


class CaseMamlLoopCached(Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.theta = {}
        for n, p in self.net.named_parameters():
            self.theta[n] = p

    def forward(self, x):
        fast = copy.copy(self.theta)
        return self.net(x, w={k: v * 0.5 for k, v in fast.items()})


class CaseFunctionalCall(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.params = dict(self.fc.named_parameters())

    def forward(self, x):
        return torch.func.functional_call(self.fc, self.params, (x,))


class CaseDeviceAtInit(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.dev = next(self.parameters()).device

    def forward(self, x):
        return self.fc(x) + torch.eye(4, device=self.dev)[0]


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


class Child(Module):
    def forward(self, x):
        return self.root[0].fc(x)


class CaseOutsideBackRef(Module):
    def __init__(self):
        super().__init__()
        self.fc, self.child = nn.Linear(4, 4), Child()
        self.child.root = (self,)

    def forward(self, x):
        return self.child(x)
