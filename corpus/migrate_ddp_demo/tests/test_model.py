import torch
from fewshot.metrics import mean_error
from fewshot.model import Learner, Smoother
from torch import nn


def tasks():
    return torch.randn(4, 5, 8), torch.randn(4, 5, 1), torch.randn(4, 3, 8)


def test_smoother_on_two_gpus():
    smoother, signals = Smoother().cuda(), torch.randn(4, 8).cuda()
    torch.testing.assert_close(nn.DataParallel(smoother)(signals), smoother(signals))


def test_learner_on_two_gpus():
    learner, batch = Learner(8).cuda(), [part.cuda() for part in tasks()]
    torch.testing.assert_close(nn.DataParallel(learner)(*batch), learner(*batch))


def test_mean_error():
    assert mean_error(torch.zeros(4), torch.ones(4)) == 1


def test_learner_on_the_cpu():
    assert Learner(8)(*tasks()).shape == (4, 3, 1)


def test_checkpoint_keys():
    assert [*Smoother().state_dict(), *Learner(8).state_dict()] == ["head.weight", "head.bias"]
