"""Loading whole batches once for the job."""

from __future__ import annotations

import copyreg
import functools
import io
import os
import pickle
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_storage

from .exchange import _exchange, _stop
from .job import _in_lockstep, rank, world_size


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[type-arg]
    """torch's DataLoader. Under torchrun, only rank 0's workers load, and every rank gets their batches."""

    def __iter__(self) -> Any:
        if world_size() == 1 or self.num_workers == 0 or not _in_lockstep():
            return super().__iter__()
        pins, self.pin_memory = self.pin_memory, False  # the batch must stay in shared memory
        # The other ranks run just the sampler, since the script may read its state.
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        batches = super().__iter__() if rank() == 0 else iter(sampler)
        self.pin_memory = pins
        _exchange("the start of a loader")
        return _SharedBatches(self, batches)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the loader that it replaces, so that the file loads without this module."""
        kind = torch.utils.data.DataLoader if type(self) is DataLoader else type(self)
        return copyreg._reconstructor, (kind, object, None), vars(self)  # type: ignore[attr-defined]


class _SharedBatches(Iterator[Any]):
    def __init__(self, loader: Any, batches: Any) -> None:
        self.loader, self.batches = loader, batches

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        if not _in_lockstep():
            _stop("a loader passed to a thread or to one rank. Make it with torch's own DataLoader.")
        try:
            batch, generator = [next(self.batches, None)], self.loader.generator
        except Exception as error:
            _exchange("a batch", error=error)
        has_ended, state = _exchange("a batch", (batch[0] is None, generator and generator.get_state()))[0]
        if generator:
            generator.set_state(state)
        if has_ended:
            raise StopIteration
        with torch.inference_mode(False):
            return _from_rank_zero(batch)


@functools.lru_cache(maxsize=None)
def _node_groups() -> tuple[Any, Any]:
    """The first rank of each node, and the ranks of this one."""
    firsts = [k for k, local in enumerate(_exchange("the nodes", os.environ["LOCAL_RANK"])) if local == "0"]
    nodes = [list(range(first, end)) for first, end in zip(firsts, [*firsts[1:], world_size()])]
    return dist.new_group(firsts, backend="gloo"), dist.new_subgroups_by_enumeration(nodes, backend="gloo")[0]


def _from_rank_zero(batch: list[Any]) -> Any:
    """Sends a batch once to each other node. Within a node, ranks map its tensors from shared memory."""
    (between, within), first = _node_groups(), rank() - int(os.environ["LOCAL_RANK"])
    if rank() == first and dist.get_world_size(between) > 1:
        dist.broadcast_object_list(batch, 0, between)
    packer = _FilePickler(file := io.BytesIO())
    packer.dump(batch[0] if rank() == first else None)
    dist.broadcast_object_list(packed := [file.getvalue()], first, within)
    mapped = _FileUnpickler(io.BytesIO(packed[0])).load()
    dist.barrier(within)  # the files must stay open until then
    for descriptor in packer.descriptors:
        os.close(descriptor)
    return mapped


class _FilePickler(pickle.Pickler):
    """Replaces a large storage by the path of the shared memory in which a worker has put it."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []
        self.sources: dict[int, Any] = {}

    def persistent_id(self, it: Any) -> Any:
        if type(it) is not torch.Tensor or it.layout != torch.strided or not it.is_cpu or it.requires_grad:
            return None
        storage, strategy = it.untyped_storage(), torch.multiprocessing.get_sharing_strategy()
        source = self.sources.get(storage.data_ptr())
        if source is None and storage.nbytes() >= 2**16 and strategy == "file_descriptor":
            self.descriptors.append(reduce_storage(storage)[1][1].detach())
            source = f"/proc/{os.getpid()}/fd/{self.descriptors[-1]}"
        elif source is None:
            source = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        self.sources[storage.data_ptr()] = source
        return source, storage.nbytes(), it.dtype, (it.storage_offset(), it.shape, it.stride())


class _FileUnpickler(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Any:
        source, size, dtype, layout = key
        if isinstance(source, str) and source not in vars(self):  # what a rank writes to it stays its own
            vars(self)[source] = torch.from_file(source, False, size, dtype=torch.uint8, device="cpu")
        data = vars(self)[source] if isinstance(source, str) else torch.from_numpy(source)
        return torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), *layout)
