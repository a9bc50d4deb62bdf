"""Each rank's message to all the others. A step needs several, so they must be quick."""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
import uuid
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
import torch.distributed as dist

from .job import _Job, rank, world_size

# Bytes that each rank sends through gloo at once: enough for the samples and all the random states.
_FRAME = 24576

# On one node: rank 0's connections to the other ranks, or another rank's one to it.
_lines: list[Any] = []


def _bytes_of(row: torch.Tensor) -> bytes:
    data = bytearray(row.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(row)
    return bytes(data)


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _swap(message: Any) -> list[Any] | None:
    """Every rank's message, or None if one of them has left."""
    data = pickle.dumps(message)
    on_one_node = os.name == "posix" and _Job.local_size == world_size() > 1
    try:
        received = _swap_on_node(data) if on_one_node else _swap_over_gloo(data)
    except (RuntimeError, OSError, EOFError):
        return None
    return [pickle.loads(part) for part in received]


def _swap_over_gloo(data: bytes) -> list[Any]:
    data = len(data).to_bytes(8, "big") + data
    received = _swap_frames(data, _FRAME)
    longest = 8 + max(int.from_bytes(part[:8], "big") for part in received)
    return [part[8:] for part in (_swap_frames(data, longest) if longest > _FRAME else received)]


def _swap_frames(data: bytes, size: int) -> list[bytearray]:
    """An all-gather, sent directly: that takes one hop, and wakes none of gloo's workers."""
    parts = [bytearray(size) for _ in range(world_size())]
    parts[rank()][: len(data)] = data[:size]
    with torch.inference_mode(False):
        others = {index: torch.frombuffer(part, dtype=torch.uint8) for index, part in enumerate(parts)}
        mine = others.pop(rank())
        transfers: list[Any] = [dist.irecv(part, index) for index, part in others.items()]
        for transfer in transfers + [dist.isend(mine, index) for index in others]:
            transfer.wait()
    return parts


def _swap_on_node(data: bytes) -> list[Any]:
    """Through rank 0. gloo would pass each message to a thread, which waits for a core when all are busy."""
    if not _lines:
        _connect()
    try:
        if rank() != 0:
            _lines[0].send_bytes(data)
            received = pickle.loads(_next_from(_lines[0]))
            return [*received[: rank()], data, *received[rank() :]]
        received = [data, *map(_next_from, _lines)]
        for index, line in enumerate(_lines, 1):
            line.send_bytes(pickle.dumps(received[:index] + received[index + 1 :]))
        return received
    except BaseException:  # after half an exchange, later messages would pair up wrongly
        _hang_up()
        raise


def _next_from(line: Any) -> Any:
    """Stays awake for a short wait, since falling asleep and waking would take longer than the message."""
    watcher, deadline = select.poll(), time.perf_counter() + 0.003
    watcher.register(line, select.POLLIN)
    while not watcher.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return line.recv_bytes()


def _connect() -> None:
    """Only this machine can reach the port, and only with the key, which the ranks get through gloo."""
    key = uuid.uuid4().bytes
    if rank() == 0:
        with Listener(("127.0.0.1", 0), backlog=world_size(), authkey=key) as listener:
            _swap_over_gloo(pickle.dumps((listener.address, key)))
            lines = [listener.accept() for _ in range(1, world_size())]
        _lines.extend(sorted(lines, key=lambda line: int(line.recv())))
    else:
        address, key = pickle.loads(_swap_over_gloo(b"")[0])
        _lines.append(Client(address, authkey=key))
        _lines[0].send(rank())
    for line in _lines:
        with socket.fromfd(line.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
            same.setblocking(True)  # whatever default timeout the program has set
            same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    os.register_at_fork(after_in_child=_hang_up)  # or a worker would keep a dead rank's line open


def _hang_up() -> None:
    for line in _lines:
        line.close()
