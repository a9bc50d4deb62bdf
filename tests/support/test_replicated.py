"""What a `Replicated` attribute promises on a single device."""

import copy
import pickle

import pytest
import torch
from torch import nn

from codemods.support.buffers import Replicated, refresh
from codemods.support.replicas import match_prefix


class Bank(nn.Module):
    filters = Replicated()

    def __init__(self):
        super().__init__()
        self.filters = [torch.ones(2), {"gain": torch.zeros(2), "name": "edge"}]


def test_it_stays_a_list_that_can_be_changed_in_place():
    bank = Bank()
    assert type(bank.filters) is list and bank.filters is bank.filters
    bank.filters.append(torch.ones(3))
    refresh(bank, "filters")
    assert bank.double().filters[2].dtype == bank.filters[1]["gain"].dtype == torch.float64
    assert not bank.state_dict() and not list(bank.parameters())


def test_reassigning_drops_the_old_buffers():
    bank = Bank()
    bank.filters = bank.filters[:1]
    assert len(list(bank.buffers())) == 1
    del bank.filters
    assert not hasattr(bank, "filters") and not list(bank.buffers())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda bank: pickle.loads(pickle.dumps(bank))])
def test_a_copy_has_tensors_of_its_own(duplicate, monkeypatch):
    monkeypatch.setattr(Bank, "__module__", "torch")
    monkeypatch.setattr(torch, "Bank", Bank, raising=False)
    bank = Bank()
    twin = duplicate(bank)
    twin.filters[0].add_(1)
    assert twin.double().filters[0].tolist() == [2, 2] and twin.filters[0].dtype == torch.float64
    assert bank.filters[0].tolist() == [1, 1]


def test_a_tensor_that_is_trained_keeps_its_identity():
    bank, trained = Bank(), torch.ones(2)
    bank.filters = [trained]
    trained.requires_grad_()
    assert bank.double().filters[0] is trained


def test_a_parameter_or_layer_of_that_name_is_registered_as_before():
    bank = Bank()
    bank.filters = nn.Linear(2, 2)
    assert list(bank.state_dict()) == ["filters.weight", "filters.bias"]
    assert isinstance(bank.filters, nn.Linear)


def test_a_layer_that_is_named_module_keeps_its_keys():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    state = model.state_dict()
    assert match_prefix(model, state) is state
    assert list(match_prefix(model, nn.DataParallel(model).state_dict())) == list(state)
