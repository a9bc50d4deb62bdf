"""Loading each sample once for the whole job."""

from __future__ import annotations

import copyreg
import weakref
from collections import deque
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from .dormant import _WithDormantWorkers
from .job import _in_lockstep, rank, world_size
from .meeting import _call_path, _meet, _stop, _try_to_meet
from .parcels import _Parcel

_TorchIterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[type-arg]
    """torch's DataLoader. Under torchrun, only rank 0's workers load, and every rank gets their batches."""

    _shared_from: Any = None  # the place in the program from which a whole epoch was last shared

    def _get_iterator(self) -> Any:
        streams = isinstance(self.dataset, torch.utils.data.IterableDataset)
        if world_size() == 1 or self.num_workers == 0 or streams:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _SharedBatches(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the loader that it replaces, so that the file loads without this module."""
        if type(self) is not DataLoader:
            return super().__reduce_ex__(protocol)
        plain = torch.utils.data.DataLoader, object, None
        return copyreg._reconstructor, plain, vars(self)  # type: ignore[attr-defined]


class _SharedBatches(_TorchIterator):  # type: ignore[misc]
    """Rank 0 runs the original's workers, so their seeds, state and output stay the same.

    The other ranks run the sampler too, but hold its tasks back. If the ranks ever fail to meet for a batch,
    they hand all those tasks to their own workers, which then stand where rank 0's do, and go on alone.
    Once a loop has had a whole epoch shared, they no longer start those workers in advance for it.
    """

    _index_queues: list[Any]
    _workers: list[Any]

    def __init__(self, loader: DataLoader) -> None:
        self._held: Any = deque(maxlen=1000) if rank() != 0 else None
        self._owner, self._place = weakref.ref(loader), _call_path()
        self._dormant = rank() != 0 and loader._shared_from == self._place and not loader.persistent_workers
        super().__init__(_WithDormantWorkers(loader) if self._dormant else loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._sharing = rank() == 0 or self._held is not None
        self._parcels: dict[int, _Parcel] = {}
        super()._reset(loader, first_iter)

    def _try_put_index(self) -> None:
        held, queues = self._held, self._index_queues
        if held is not None:
            self._index_queues = [SimpleNamespace(put=lambda t, q=q: held.append((q, *t))) for q in queues]
        try:
            super()._try_put_index()
        finally:
            self._index_queues = queues

    def _next_data(self) -> Any:
        if self._sharing and self._rcvd_idx < self._send_idx and not self._share(self._rcvd_idx):
            self._sharing = False
            if (loader := self._owner()) is not None:
                loader._shared_from = None
            if self._held is not None:
                self._catch_up()
        if self._sharing and 1 < self._rcvd_idx == self._send_idx and (loader := self._owner()) is not None:
            loader._shared_from = self._place
        return super()._next_data()

    def _share(self, number: int) -> bool:
        """Gives every rank this batch, and starts to send the next if it is ready."""
        if not _in_lockstep():
            return False
        fresh = self._pack(number) if rank() == 0 else None
        notices = None if fresh is None else {index: parcel.notice() for index, parcel in fresh.items()}
        replies = _try_to_meet((self._base_seed, number, list(self._parcels)), notices)
        if replies is None or replies[0] is None:
            return False
        new = fresh or {index: _Parcel.expected(it, self._pin_memory) for index, it in replies[0].items()}
        if any(parcel.files for parcel in new.values()):
            mapped = {index: parcel.mapped_rows() for index, parcel in new.items() if parcel.files}
            # Rank 0 must keep its files open until then.
            if all(_meet("a batch in shared memory", all(mapped.values()))):
                for index, rows in mapped.items():
                    new[index].rows, new[index].is_mapped = rows or [], True
        for index, parcel in new.items():
            self._parcels[index] = parcel
            parcel.start()
        parcel = self._parcels.pop(number)
        parcel.wait()
        if rank() != 0:
            self._file(number, parcel.open())
        elif parcel.is_mapped:  # or the others would see what this rank writes to its batch
            self._task_info[number] = self._task_info[number][0], parcel.open()
        return True

    def _pack(self, number: int) -> dict[int, _Parcel] | None:
        tasks = self._task_info  # each is (worker,) until it is (worker, batch)
        while len(tasks[number]) == 1:
            self._file(*self._get_data())
        while len(tasks.get(number + 1, ())) == 1 and (result := self._try_get_data(0)[1]):
            self._file(*result)
        ready = [n for n in (number, number + 1) if len(tasks.get(n, ())) == 2 and n not in self._parcels]
        with suppress(Exception):
            parcels = {index: _Parcel.of(tasks[index][1]) for index in ready}
            # Slices of a dataset in memory cost nothing to load, and would take all of it along.
            if number > 0 or not parcels[0].is_wasteful:
                return parcels
        return None

    def _file(self, number: int, batch: Any) -> None:
        self._task_info[number] += (batch,)
        self._tasks_outstanding -= 1

    def _catch_up(self) -> None:
        held, self._held = self._held, None
        # A worker that starts within an epoch would see what the loop has changed in the dataset since.
        if len(held) == held.maxlen or (self._dormant and self._rcvd_idx > 0):
            _stop(
                "rank 0 no longer sends the batches of a loader. If it printed no error, the loader has "
                "passed to a thread or to one rank: make it with torch's own DataLoader."
            )
        if self._dormant:
            self._workers = [worker.wake() for worker in self._workers]
        for position, (queue, number, indices) in enumerate(held):
            is_due = position >= len(held) - self._tasks_outstanding
            queue.put((number if is_due else -1, indices))

    def _get_data(self) -> Any:
        while (result := super()._get_data())[0] == -1:  # loaded only in order to catch up
            pass
        return result
