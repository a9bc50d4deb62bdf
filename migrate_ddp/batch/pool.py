"""Runs tasks in processes of their own, so that a crash, a hang or a prompt costs only one of them."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

Task = TypeVar("Task")
Answer = TypeVar("Answer")

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Step:
    """What a task is doing."""

    text: str
    timed: bool = True


@dataclass(frozen=True)
class Ended:
    """Stands in for the answer of a task that gave none."""

    cause: str


@dataclass
class _Worker:
    process: BaseProcess
    messages: Connection
    seconds: float = 0
    step: Step = Step("Starting")
    asked_to_end: bool = False

    def signal(self, number: int) -> None:
        assert self.process.pid
        # It leads a group only once it has started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.messages.close()


class Pool(Generic[Task, Answer]):
    def __init__(self, work: Callable[[Task, Callable[[Step], None]], Answer], size: int, limit: int) -> None:
        self._work, self._size, self._limit = work, size, limit
        self._workers: dict[int, _Worker] = {}
        # Forked, because starting Python and loading the rules takes longer than most repositories do.
        self._context = multiprocessing.get_context("fork")

    def run(
        self, tasks: Sequence[Task], watch: Callable[[dict[int, Step]], None]
    ) -> Generator[tuple[int, Answer | Ended], None, None]:
        """The answer for each task, by its position, as they come. Closing this ends the workers."""
        waiting = deque(enumerate(tasks))
        lifeline, held = self._context.Pipe(duplex=False)
        try:
            while waiting or self._workers:
                while waiting and len(self._workers) < self._size:
                    self._start(*waiting.popleft(), lifeline, held)
                watch({number: worker.step for number, worker in self._workers.items()})
                start = time.monotonic()
                wait([worker.messages for worker in self._workers.values()], timeout=0.5)
                elapsed = time.monotonic() - start
                for number, worker in list(self._workers.items()):
                    if (answer := self._attend(worker, elapsed)) is not None:
                        self._workers.pop(number).end()
                        yield number, answer
        finally:
            held.close()
            deadline = time.monotonic() + _GRACE_SECONDS
            for worker in self._workers.values():
                wait([worker.process.sentinel], timeout=max(0, deadline - time.monotonic()))
                worker.end()
            lifeline.close()

    def _start(self, number: int, task: Task, lifeline: Connection, held: Connection) -> None:
        messages, outbox = self._context.Pipe(duplex=False)
        process = self._context.Process(target=self._serve, args=(task, outbox, lifeline, held))
        process.start()
        outbox.close()
        self._workers[number] = _Worker(process, messages)

    def _serve(self, task: Task, outbox: Connection, lifeline: Connection, held: Connection) -> None:
        with suppress(KeyboardInterrupt, BrokenPipeError):
            os.setsid()  # without a terminal, ssh and git cannot wait for a password
            held.close()
            signal.signal(signal.SIGTERM, _unwind)
            threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()
            outbox.send(self._work(task, outbox.send))

    def _attend(self, worker: _Worker, elapsed: float) -> Answer | Ended | None:
        worker.seconds += elapsed * (worker.step.timed or worker.asked_to_end)
        try:
            while worker.messages.poll():
                message: Step | Answer = worker.messages.recv()
                if not isinstance(message, Step):
                    return message
                worker.step = message
        except (EOFError, OSError):
            return self._ended(worker)
        if worker.seconds > self._limit + _GRACE_SECONDS:
            return self._ended(worker)
        if worker.seconds > self._limit and not worker.asked_to_end:
            worker.asked_to_end = True
            worker.signal(signal.SIGTERM)
        return None

    def _ended(self, worker: _Worker) -> Ended:
        if worker.asked_to_end:
            return Ended(f"stopped after {self._limit} s (--time-limit), at: {worker.step.text}")
        return Ended(f"its process was killed, perhaps for lack of memory, at: {worker.step.text}")


def _unwind(_number: int, _frame: object) -> None:
    """Like Ctrl-C, so that temporary folders go. A second signal must not cut that short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_with(lifeline: Connection) -> None:
    """The pipe closes when the batch ends, also if it is killed."""
    wait([lifeline])
    os.killpg(0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)
