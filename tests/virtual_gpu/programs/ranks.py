"""Run by torchrun on two virtual GPUs. Fails on the first expectation that does not hold."""

import copy
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from migrate_ddp.injected.virtual_gpu import ROUNDING_VARIABLE

RANK = int(os.environ["LOCAL_RANK"])


def gradients(model):
    return [parameter.grad.cpu() for parameter in model.parameters()]


def collectives():
    assert (dist.get_backend(), dist.is_nccl_available()) == ("nccl", True)
    mine = torch.tensor([RANK + 1.0], device="cuda")
    total = mine.clone()
    dist.all_reduce(total)
    assert (total.item(), total.device.index) == (3, RANK)
    for shape in ((2,), (2, 1)):
        gathered = torch.empty(shape, device="cuda")
        dist.all_gather_into_tensor(gathered, mine)
        assert gathered.flatten().tolist() == [1, 2]
    objects = [None, None]
    dist.all_gather_object(objects, mine)
    assert [tensor.device.index for tensor in objects] == [0, 1]
    dist.barrier(device_ids=[RANK])


def cpu_tensors_need_gloo():
    for group in (None, dist.new_group([0, 1])):
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)
    for backend in ("gloo", "cpu:gloo,cuda:nccl"):
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group(backend=backend))
        assert total.item() == 2


def ddp_equals_data_parallel_with_dropout():
    for options in (
        {},
        {"find_unused_parameters": True},
        {"static_graph": True, "gradient_as_bucket_view": True},
    ):
        torch.manual_seed(0)
        model, batch = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)), torch.randn(6, 4)
        threaded = nn.DataParallel(copy.deepcopy(model).cuda(0))
        distributed = DistributedDataParallel(model.cuda(), device_ids=[RANK], **options)
        for step in range(3):
            for wrapper, inputs, scale in ((threaded, batch, 1), (distributed, batch.chunk(2)[RANK], 2)):
                torch.manual_seed(step)
                wrapper.zero_grad()
                (wrapper(inputs).sum() * scale).backward()
            torch.testing.assert_close(gradients(distributed), gradients(threaded), rtol=0, atol=0)


def sync_batch_norm_equals_one_big_batch():
    torch.manual_seed(0)
    whole, batch = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), torch.randn(5, 2, 4)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
    whole(batch).sin().sum().backward()
    distributed = DistributedDataParallel(synced, device_ids=[RANK])
    (distributed(batch.chunk(2)[RANK]).sin().sum() * 2).backward()
    torch.testing.assert_close(gradients(synced), gradients(whole))
    torch.testing.assert_close(synced.state_dict(), whole.state_dict(), check_device=False)


def broadcasts_into_slices():
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for device in ("cpu", f"cuda:{RANK}"):
        whole = torch.full((4, 2), RANK + 1.0, device=device)
        works = [dist.broadcast(part, rank, group, async_op=True) for rank, part in enumerate(whole.chunk(2))]
        for work in works:
            work.wait()
        assert (whole[:, 0].tolist(), str(whole.device)) == ([1, 1, 2, 2], device)


def on_both_ranks(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach())
    return [part.tolist() for part in both]


def ranks_round_differently_but_reduce_alike():
    model = DistributedDataParallel(nn.Linear(4, 4).cuda())
    with mock.patch.dict(os.environ, {ROUNDING_VARIABLE: "1e-3"}):
        output = model(torch.ones(2, 4).cuda())
        output.square().sum().backward()
        outputs, grads = on_both_ranks(output), on_both_ranks(model.module.weight.grad)
    assert outputs[0] != outputs[1]
    assert grads[0] == grads[1]


def a_trip_to_the_cpu_cuts_the_hooks_of_ddp():
    for trip, expected in ((nn.Module.cuda, [[[1.5]], [[1.5]]]), (nn.Module.cpu, [[[1]], [[2]]])):
        model = DistributedDataParallel(nn.Linear(1, 1).cuda())
        trip(model).cuda()
        model(torch.tensor([RANK + 1.0]).cuda()).backward()
        assert on_both_ranks(model.module.weight.grad) == expected


def compiling_inside_or_around_ddp_changes_nothing():
    def inside(model):
        return DistributedDataParallel(torch.compile(model))

    def around(model):
        return torch.compile(DistributedDataParallel(model))

    results = []
    for build in (DistributedDataParallel, inside, around):
        torch.manual_seed(0)
        model = build(nn.Linear(2, 2).cuda())
        model(torch.full((2,), RANK + 1.0).cuda()).square().sum().backward()
        results.append([grad.tolist() for grad in gradients(model)])
    assert results[0] == results[1] == results[2]


def a_rank_cannot_take_the_gpu_of_another():
    if RANK == 1:
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected : rank 0 and rank 1"):
            dist.all_reduce(torch.ones(1, device=0))


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
collectives()
cpu_tensors_need_gloo()
ddp_equals_data_parallel_with_dropout()
sync_batch_norm_equals_one_big_batch()
broadcasts_into_slices()
ranks_round_differently_but_reduce_alike()
a_trip_to_the_cpu_cuts_the_hooks_of_ddp()
compiling_inside_or_around_ddp_changes_nothing()
a_rank_cannot_take_the_gpu_of_another()
dist.barrier()
time.sleep(0.25)  # gloo can abort if Python exits while its threads still free tensors
dist.destroy_process_group()
print(f"rank {RANK} finished")
