"""Tensors end up on the device where CUDA would put them, and say so."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn


def on_second():
    return torch.ones(2, 2, device="cuda:1")


def reloaded(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def within(context, make):
    with context:
        return make()


@torch.jit.script
def scripted(tensor):
    return torch.zeros(2, device=tensor.device), tensor + torch.ones(2, device=tensor.device)


ON_SECOND_GPU = {
    "index": lambda: torch.ones(2).to(1),
    "device from index": lambda: torch.ones(2).to(torch.device(1)),
    "to tensor": lambda: torch.ones(2).to(on_second()),
    "to dtype": lambda: on_second().to(torch.int32, copy=True),
    "type_as": lambda: torch.ones(2).long().type_as(on_second()),
    "type": lambda: on_second().type("torch.cuda.LongTensor"),
    "tensor of tensor": lambda: torch.as_tensor(on_second(), dtype=torch.int32),
    "tensor of list": lambda: torch.tensor([1.0], device=1, requires_grad=True),
    "new": lambda: on_second().new(3),
    "new from list": lambda: on_second().new([3]),
    "new_tensor": lambda: on_second().new_tensor([3]),
    "new_zeros": lambda: on_second().new_zeros(3),
    "list index": lambda: on_second()[[1, 0]],
    "cpu index": lambda: on_second()[torch.tensor([1, 0])],
    "cpu scalar": lambda: torch.tensor(2.0) - on_second(),
    "parameter": lambda: nn.Parameter(on_second()),
    "variable": lambda: torch.autograd.Variable(on_second()),
    "module": lambda: nn.Linear(2, 2).to(1).weight,
    "module argument": lambda: nn.Linear(2, 2, device="cuda:1").weight,
    "from meta": lambda: nn.Linear(2, 2, device="meta").to_empty(device=1).weight,
    "lazy module": lambda: nn.LazyLinear(2).cuda(1)(on_second()),
    "current device": lambda: within(torch.cuda.device(1), lambda: torch.ones(2).cuda()),
    "current device for legacy type": lambda: within(
        torch.cuda.device(1), lambda: torch.cuda.LongTensor([2])
    ),
    "stream": lambda: within(torch.cuda.stream(torch.cuda.Stream(1)), lambda: torch.ones(2, device="cuda")),
    "generic stream": lambda: within(torch.Stream("cuda:1"), lambda: torch.ones(2, device="cuda")),
    "default device": lambda: within(torch.device("cuda:1"), lambda: torch.tensor([1]) + torch.rand(1)),
    "deepcopy": lambda: copy.deepcopy(on_second()),
    "deepcopy of module": lambda: copy.deepcopy(nn.BatchNorm1d(2).cuda(1)).running_mean,
    "pickle": lambda: pickle.loads(pickle.dumps(on_second())),
    "load": lambda: reloaded(on_second()),
    "load of old format": lambda: reloaded(on_second(), zipped=False),
    "map_location": lambda: reloaded(torch.ones(2).cuda(), map_location={"cuda:0": "cuda:1"}),
    "map_location function": lambda: reloaded(torch.ones(2), map_location=lambda storage, _: storage.cuda(1)),
    "storage": lambda: on_second().untyped_storage(),
    "csr": lambda: torch.eye(2).to_sparse_csr().cuda(1).crow_indices(),
    "sparse": lambda: torch.sparse_coo_tensor([[0]], [1.0], (2,), device=1).coalesce().indices(),
    "dlpack": lambda: torch.from_dlpack(on_second()),
    "dlpack capsule": lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(on_second())),
    "numpy index": lambda: torch.ones(2).to(np.int64(1)),
    "filled from another gpu": lambda: on_second().masked_fill(on_second() > 0, torch.tensor(2.0, device=0)),
    "script factory": lambda: scripted(on_second())[0],
}
ON_CPU = {
    "cpu": lambda: on_second().cpu(),
    "like": lambda: torch.ones_like(on_second(), device="cpu"),
    "new_zeros": lambda: on_second().new_zeros(2, device="cpu"),
    "type": lambda: on_second().type(torch.FloatTensor),
    "legacy constructor": lambda: torch.Tensor(3),
    "map_location": lambda: reloaded(on_second(), map_location="cpu"),
    "filled from a gpu": lambda: torch.ones(2).fill_(on_second().sum()),
    "assigned from a gpu": lambda: torch.ones(2).index_put_([torch.tensor([0])], on_second().sum()),
    "pinned": lambda: torch.ones(2, pin_memory=True),
    "storage": lambda: on_second().untyped_storage().cpu(),
    "script factory": lambda: scripted(torch.ones(2))[0],
}


@pytest.mark.parametrize("name", ON_SECOND_GPU)
def test_on_second_gpu(name):
    result = ON_SECOND_GPU[name]()
    assert (result.device, result.is_cuda) == (torch.device("cuda:1"), True)


@pytest.mark.parametrize("name", ON_CPU)
def test_on_cpu(name):
    result = ON_CPU[name]()
    assert (result.device, result.is_cuda) == (torch.device("cpu"), False)


def test_moving_copies_and_staying_does_not():
    array = np.ones(2, dtype=np.float32)
    source = torch.from_numpy(array)
    for moved in (source.cuda(), torch.as_tensor(array, device=0), torch.as_tensor(source, device=0)):
        assert moved.zero_().to("cuda") is moved
    assert source.is_cpu
    assert array.tolist() == [1, 1]


def test_tensors_describe_themselves():
    tensor = on_second()
    assert "device='cuda:1'" in repr(tensor)
    assert (tensor.type(), tensor.get_device()) == ("torch.cuda.FloatTensor", 1)
    for value, expected in ((tensor, [True, False, False]), (tensor.cpu(), [False, True, False])):
        types = torch.cuda.FloatTensor, torch.FloatTensor, torch.cuda.LongTensor
        assert [isinstance(value, tensor_type) for tensor_type in types] == expected


def test_subclass_survives_a_move():
    class Image(torch.Tensor):
        pass

    image = Image([1.0])
    for moved in (image.cuda(1), image.cuda(device=1), image.to(device="cuda:1")):
        assert (type(moved), moved.device.index) == (Image, 1)


def test_cuda_as_default_tensor_type():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        made = [torch.Tensor(2), torch.Tensor([2]), torch.zeros(2), torch.tensor([2.0]), torch.FloatTensor(2)]
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")
    assert [tensor.type() for tensor in made] == ["torch.cuda.DoubleTensor"] * 4 + ["torch.FloatTensor"]
    assert torch.zeros(2).type() == "torch.FloatTensor"


def test_export_with_fake_tensors():
    exported = torch.export.export(nn.ReLU(), (torch.ones(2),), strict=False)
    assert exported.module()(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]


def test_device_queries():
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 2, 0)
    assert torch.cuda.get_device_name(1) == "Virtual GPU"
    assert torch.cuda.get_device_capability() == (8, 0)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_reserved(1) == 0
