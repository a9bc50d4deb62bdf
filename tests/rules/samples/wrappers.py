"""Code that meets a wrapper where it expects the model. Each check takes whether to wrap."""

import io
from collections import OrderedDict

import torch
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


class Trainer:
    def __init__(self, parallel):
        self.model = Classifier().cuda()
        if parallel:
            self.model = nn.DataParallel(self.model)

    def features(self, x):
        return self.model.embed(x) * self.model.classes


def build(parallel):
    model = Classifier().cuda()
    return nn.DataParallel(model) if parallel else model


def check_attributes(parallel, x):
    return Trainer(parallel).features(x)


def check_indexing(parallel, x):
    stack = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).cuda()
    if parallel:
        stack = nn.DataParallel(stack)
    return stack[0](x)


def penalty(model):
    total = torch.zeros(()).cuda()
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            total = total + layer.weight.abs().sum()
    return total


def check_children(parallel, x):
    return penalty(build(parallel))


def check_names(parallel, x):
    model = build(parallel)
    return torch.tensor([p.numel() for name, p in model.named_parameters() if name.startswith("head.")])


def check_checkpoint(parallel, x):
    file = io.BytesIO()
    torch.save({"weights": build(parallel).state_dict()}, file)
    file.seek(0)
    checkpoint, model = torch.load(file), Classifier().cuda()
    model.load_state_dict(checkpoint["weights"])
    return model(x)


def check_weights_from_the_caller(parallel, x):
    learner = Classifier().cuda()
    model = nn.DataParallel(learner) if parallel else learner
    slow = OrderedDict(learner.head.named_parameters(prefix="head"))
    slopes = torch.autograd.grad(model(x, slow).square().sum(), slow.values(), create_graph=True)
    fast = {name: slow[name] - 0.1 * slope for name, slope in zip(slow, slopes, strict=True)}
    model(x, weights=fast).square().sum().backward()
    return learner.head.weight.grad


class Balanced(nn.Module):
    def __init__(self, width, backbone):
        super().__init__()
        self._backbone = [backbone]
        self.scale = nn.Parameter(torch.rand(width))

    @property
    def backbone(self):
        return self._backbone[0]

    def forward(self, x):
        self.features = self.backbone(x)
        self.cut = self.features.detach().requires_grad_()
        return self.cut * self.scale

    def backward(self, loss):
        loss.backward()
        self.features.backward(self.cut.grad / self.cut.grad.norm())


def check_unfit_module(parallel, x):
    backbone = nn.Linear(4, 3).cuda()
    model = Balanced(3, backbone=backbone).cuda()
    if parallel:
        model = nn.DataParallel(model, device_ids=[0, 1])
    (model.module if parallel else model).backward(model(x).square().sum())
    return backbone.weight.grad
