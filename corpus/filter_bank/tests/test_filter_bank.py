import torch
from filter_bank import FilterBank
from torch import nn


def test_on_two_gpus():
    bank, signal = FilterBank().cuda(), torch.randn(4, 1, 8).cuda()
    torch.testing.assert_close(nn.DataParallel(bank)(signal), bank(signal))


def test_both_forms_agree():
    signal = torch.randn(4, 1, 8)
    torch.testing.assert_close(FilterBank(stacked=True)(signal), FilterBank()(signal))


def test_parameters_keep_their_names():
    assert list(dict(FilterBank().named_parameters())) == ["smooth", "detail"]
    assert list(dict(FilterBank(stacked=True).named_parameters())) == ["taps"]
