"""Some scripts ask `stty` for its size as they start."""

import fcntl
import os
import struct
import termios
from contextlib import suppress


def offer_terminal() -> None:
    """Takes the place of an empty standard input. A prompt there gets end-of-file."""
    with suppress(OSError):
        if os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            keyboard, terminal = os.openpty()
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
            os.write(keyboard, b"\x04" * 1000)
            os.set_inheritable(keyboard, True)
            os.dup2(terminal, 0)
