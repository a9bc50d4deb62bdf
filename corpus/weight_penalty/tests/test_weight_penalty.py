import pytest
import torch
from torch import nn
from weight_penalty import Trainer, WeightPenalty


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1))


def own_weights(model):
    return (model[0].weight.abs().sum() + model[2].weight.abs().sum()).item()


def test_on_two_gpus():
    model = network().cuda()
    logs = Trainer(nn.DataParallel(model), scale=1).step(torch.randn(6, 4).cuda(), torch.randn(6, 1).cuda())
    assert logs["penalty"] == pytest.approx(own_weights(model))


def test_nested_layers_are_not_penalised():
    model = network()
    assert WeightPenalty(1)(model).item() == pytest.approx(own_weights(model))
