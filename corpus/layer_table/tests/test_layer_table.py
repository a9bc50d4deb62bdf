import torch
from layer_table import Pyramid
from torch import nn


def test_on_two_gpus():
    pyramid, features = Pyramid().cuda(), torch.randn(6, 4).cuda()
    torch.testing.assert_close(nn.DataParallel(pyramid)(features), pyramid(features))


def test_checkpoint_keys():
    expected = [f"layers.{index}.{name}" for index in range(4) for name in ("weight", "bias")]
    assert list(Pyramid().state_dict()) == expected
