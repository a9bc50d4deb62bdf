"""Run on four virtual GPUs. Narrows them down and starts children in the ways that training code does."""

import functools
import importlib
import os
import subprocess
import sys

import pytest
import torch
import torch.multiprocessing as mp

from migrate_ddp.injected.virtual_gpu import ROUNDING_VARIABLE, USAGE_VARIABLE


def spawned(rank, shared):
    assert torch.cuda.device_count() == 2
    assert shared.device == torch.device("cuda:0")
    shared += 1
    torch.ones(1, device="cuda:1")


def in_fork(check):
    child = mp.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0


def count_after(setting):
    os.environ["CUDA_VISIBLE_DEVICES"] = setting
    return torch.cuda.device_count()


def set_device_fixes_the_count():
    assert (count_after("0,1,2"), count_after("0,1")) == (3, 2)
    torch.cuda.set_device(1)
    assert (torch.cuda.is_initialized(), count_after("0")) == (True, 2)


def old_torch_keeps_its_first_count():
    torch.__version__ = "2.3.1"
    assert (count_after("0,1,2"), count_after("1")) == (3, 3)
    with pytest.raises(torch.cuda.DeferredCudaCallError):
        torch.ones(1).cuda()


def cuda_is_refused():
    for use in (torch.Tensor.cuda, torch.Tensor.pin_memory):
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            use(torch.ones(1))


def an_import_starts_the_driver():
    importlib.import_module("torch.utils.cpp_extension")
    in_fork(cuda_is_refused)
    assert (count_after("1"), torch.cuda.is_initialized()) == (1, False)
    torch.cuda.init()
    assert torch.cuda.device_count() == 4


def uuids_select_devices():
    reader, writer = mp.Pipe()
    in_fork(lambda: writer.send([f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(4)]))
    uuids = reader.recv()
    assert count_after(",".join(uuids)) == 4
    assert count_after("GPU-") == count_after(f"{uuids[0]},{uuids[0][:12]}") == 0
    assert count_after(f"{uuids[0]},GPU-unknown,{uuids[1]}") == count_after(f"{uuids[0]},1") == 1
    assert count_after(f"{uuids[3][:12]},{uuids[1]}") == 2
    assert [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(2)] == [uuids[3], uuids[1]]


def rounding_follows_the_machines_gpu():
    def send_product(setting, device):
        os.environ.update({"CUDA_VISIBLE_DEVICES": setting, ROUNDING_VARIABLE: "1e-3"})
        writer.send((torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).tolist())

    del os.environ[USAGE_VARIABLE]
    reader, writer = mp.Pipe()
    for place in (("0,1", 1), ("1", 0), ("0", 0)):
        in_fork(functools.partial(send_product, *place))
    assert reader.recv() == reader.recv() != reader.recv()


if __name__ == "__main__":
    in_fork(set_device_fixes_the_count)
    in_fork(old_torch_keeps_its_first_count)
    in_fork(an_import_starts_the_driver)
    in_fork(uuids_select_devices)
    in_fork(rounding_follows_the_machines_gpu)

    # Until a program seeds them, the GPUs draw different numbers.
    assert len({generator.initial_seed() for generator in torch.cuda.default_generators}) == 4

    for setting, count in (("", 0), ("-1", 0), ("2,7,1", 1), ("1,1", 0), ("0,1,2,3,4", 4), ("3,1", 2)):
        os.environ["CUDA_VISIBLE_DEVICES"] = setting
        torch.manual_seed(0)
        assert (torch.cuda.device_count(), torch.cuda.is_initialized()) == (count, False)

    # This starts the driver, which never reads the variable again.
    assert torch.cuda.is_available() and not torch.cuda.is_initialized()
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    shared = torch.zeros(1).cuda() * 2
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    mp.spawn(spawned, (shared,))
    assert shared.item() == 1

    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    assert torch.cuda.device_count() == 2
    child = "import torch; assert torch.cuda.device_count() == 3"
    subprocess.run([sys.executable, "-c", child], env={**os.environ, "PYTHONPATH": "."}, check=True)
