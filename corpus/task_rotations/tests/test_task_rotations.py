import torch
from models import build_model
from task_rotations import MultiTask
from torch import nn


def parts():
    return nn.Linear(3, 4).cuda(), [nn.Linear(4, 1).cuda() for _ in range(2)]


def backbone_gradient(model, backbone, inputs):
    backbone.zero_grad()
    getattr(model, "module", model).backward([output.square().mean() for output in model(inputs)])
    return backbone.weight.grad.clone()


def test_on_two_gpus():
    (backbone, heads), inputs = parts(), torch.randn(6, 3).cuda()
    expected = backbone_gradient(MultiTask(backbone, heads, 4).cuda(), backbone, inputs)
    torch.testing.assert_close(backbone_gradient(build_model(backbone, heads, 4), backbone, inputs), expected)


def test_only_the_rotations_are_parameters():
    assert len(list(MultiTask(*parts(), 4).parameters())) == 2
