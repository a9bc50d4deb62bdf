"""Progress on long steps, on stderr."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Update = Callable[[str], None]
Progress = Callable[[str], AbstractContextManager[Update]]
"""Called with a step's name. While the step lasts, it may report how far it is."""

_LOG_INTERVAL = 30


@contextmanager
def shown(step: str) -> Iterator[Update]:
    """A line for each step. A terminal sees it count up; a log gets a line now and then."""
    with _ticking(step, keep=True) as update:
        yield update


@contextmanager
def when_slow(step: str) -> Iterator[Update]:
    """Nothing unless the step takes a while, and no trace on a terminal afterwards."""
    with _ticking(step, keep=False) as update:
        yield update


@contextmanager
def _ticking(step: str, keep: bool) -> Iterator[Update]:
    terminal, start, finished, detail = sys.stderr.isatty(), time.monotonic(), threading.Event(), ""

    def update(text: str) -> None:
        nonlocal detail
        detail = f"{text}, "

    def status() -> str:
        return f"{step} ({detail}{time.monotonic() - start:.0f} s)"

    def write(line: str) -> None:
        # Wrapping is turned off, or a line wider than the terminal could not be redrawn.
        sys.stderr.write(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h" if terminal else f"{line}\n")
        sys.stderr.flush()

    def tick() -> None:
        while not finished.wait(1 if terminal else _LOG_INTERVAL):
            write(status())

    if keep:
        write(f"{step}...")
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield update
    finally:
        finished.set()
        ticker.join()
        if terminal:
            write(f"{status()}\n" if keep else "")
