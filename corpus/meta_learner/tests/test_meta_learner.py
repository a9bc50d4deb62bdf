import torch
from meta_learner import MetaLearner
from torch import nn


def episodes():
    return torch.randn(4, 6, 4), torch.randint(3, (4, 6)), torch.randn(4, 2, 4)


def gradients(model, batch):
    return torch.autograd.grad(model(*batch).square().mean(), list(model.parameters()))


def test_on_two_gpus():
    learner, batch = MetaLearner().cuda(), [part.cuda() for part in episodes()]
    torch.testing.assert_close(gradients(nn.DataParallel(learner), batch), gradients(learner, batch))


def test_every_parameter_learns():
    assert all(gradient.abs().sum() > 0 for gradient in gradients(MetaLearner(), episodes()))
