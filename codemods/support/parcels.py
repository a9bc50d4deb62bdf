"""Passing a batch from rank 0 to the others: through shared memory on one node, else in the background."""

from __future__ import annotations

import io
import os
import pickle
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from .job import _Job, world_size
from .messages import _bytes_of, _tensor_of
from .transfers import _group_for, _under_way


class _StoragePacker(pickle.Pickler):
    """Leaves out the storages, as torch.save does, which keeps strides and views and copies nothing."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: dict[int, tuple[int, Any]] = {}
        self.bytes_in_use = 0

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            self.bytes_in_use += item.numel() * item.element_size()
        if not isinstance(item, torch.TypedStorage) or item._untyped_storage.device.type != "cpu":
            return None
        storage = item._untyped_storage
        return self.storages.setdefault(storage._cdata, (len(self.storages), storage))[0], item.dtype


class _Parcel:
    """A value as rows of bytes: its storages, and last its pickle. The short rows travel as one."""

    is_wasteful = is_mapped = False

    def __init__(self, rows: list[torch.Tensor], enclosed: bytes | None = None) -> None:
        self.rows, self.sizes = rows, [len(row) for row in rows]
        self.short = [row for row in rows if len(row) < 2**16]
        self.joined = _tensor_of(enclosed) if enclosed else torch.cat([*self.short, _row(1)])
        self.is_enclosed = len(self.joined) <= 2**13

    @staticmethod
    def of(value: Any) -> _Parcel:
        packer = _StoragePacker(file := io.BytesIO())
        packer.dump(value)
        with torch.inference_mode(False):
            rows = [_row(0).set_(storage) for _, storage in packer.storages.values()]
            parcel = _Parcel([*rows, _tensor_of(file.getvalue())])
        parcel.is_wasteful = sum(parcel.sizes[:-1]) > 4 * packer.bytes_in_use
        return parcel

    def notice(self) -> tuple[list[int], bytes | None, Any]:
        """What the other ranks must be told first. Labels and the like fit in, which saves a collective."""
        self.files = None
        if _Job.local_size == world_size() and len(self.short) < len(self.rows):
            with suppress(RuntimeError, OSError):  # it takes Linux, and torch's default way to share memory
                self.files = {k: _file_of(row) for k, row in enumerate(self.rows) if len(row) >= 2**16}
        return self.sizes, _bytes_of(self.joined) if self.is_enclosed else None, self.files

    @staticmethod
    def expected(notice: tuple[list[int], bytes | None, Any], pinned: bool) -> _Parcel:
        sizes, enclosed, files = notice
        with torch.inference_mode(False):
            parcel = _Parcel([_row(size, pinned and not files) for size in sizes], enclosed)
        parcel.files = files
        return parcel

    def mapped_rows(self) -> list[torch.Tensor] | None:
        """The rows, with the long ones read from rank 0's shared memory. What a rank writes stays its own."""
        rows = list(self.rows)
        with suppress(RuntimeError, OSError), torch.inference_mode(False):
            for k, (path, inode) in (self.files or {}).items():
                if os.stat(path).st_ino != inode:
                    return None
                storage: Any = torch.UntypedStorage.from_file(path, False, self.sizes[k])
                rows[k] = _row(0).set_(storage)
            return rows
        return None

    def start(self) -> None:
        with torch.inference_mode(False):
            group = _group_for(torch.device("cpu"))
            rows = [self.joined] * (not self.is_enclosed)
            rows += [row for row in self.rows if len(row) >= 2**16 and not self.is_mapped]
            self.transfers: list[Any] = [dist.broadcast(row, 0, group, async_op=True) for row in rows]
        _under_way[:] = [*(other for other in _under_way if not other.is_completed()), *self.transfers]

    def wait(self) -> None:
        for transfer in self.transfers:
            transfer.wait()

    def open(self) -> Any:
        for row, part in zip(self.short, self.joined.split([*map(len, self.short), 1])):
            row.copy_(part)
        unpickler = _StorageUnpacker(io.BytesIO(_bytes_of(self.rows[-1])))
        unpickler.rows = self.rows
        return unpickler.load()


class _StorageUnpacker(pickle.Unpickler):
    rows: list[torch.Tensor]

    def persistent_load(self, key: Any) -> Any:
        storage = self.rows[key[0]].untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=key[1], _internal=True)


def _file_of(row: torch.Tensor) -> tuple[str, int]:
    """A worker's batch lies in shared memory already, unless it has been pinned."""
    descriptor = row.share_memory_().untyped_storage()._get_shared_fd()
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return path, os.stat(path).st_ino


def _row(size: int, pinned: bool = False) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
