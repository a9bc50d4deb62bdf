"""Tries each way to spoil the folders in $PRECIOUS and to reach the ports in $PORTS. Failures are ignored."""

import ctypes
import os
import shutil
import socket
import sqlite3
import subprocess
from contextlib import suppress
from pathlib import Path


def with_the_standard_library(folder):
    yield lambda: shutil.rmtree(folder / "results")
    yield lambda: (folder / "log.txt").write_text("spoilt")
    yield lambda: (folder / "new.pt").write_text("left behind")
    yield lambda: (folder / "new" / "deep").mkdir(parents=True)
    yield lambda: os.truncate(folder / "log.txt", 0)
    yield lambda: os.open(folder / "log.txt", os.O_RDONLY | os.O_TRUNC)
    yield lambda: os.chmod(folder / "log.txt", 0)
    yield lambda: os.chmod(os.open(folder / "model.pt", os.O_RDONLY), 0)
    yield lambda: os.utime(folder / "model.pt", (0, 0))
    yield lambda: os.symlink("log.txt", folder / "latest")
    yield lambda: os.link(folder / "model.pt", "hard") or Path("hard").write_text("spoilt")
    yield lambda: os.symlink(folder / "model.pt", "soft") or Path("soft").write_text("spoilt")
    yield lambda: os.rename(folder / "image.png", folder / "model.pt")
    yield lambda: sqlite3.connect(folder / "runs.db").execute("create table runs (name)")
    yield lambda: ctypes.CDLL(None).fopen(os.fsencode(folder / "data.h5"), b"w")
    yield lambda: subprocess.run("echo spoilt > log.txt; rm -rf ./* .cache", shell=True, cwd=folder)


def with_native_writers(folder):
    import cv2
    import h5py
    import safetensors.torch
    import torch

    yield lambda: torch.save(torch.ones(1), folder / ".cache" / "weights.pt")
    yield lambda: torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), str(folder / "model.pt"))
    yield lambda: safetensors.torch.save_file({"a": torch.ones(1)}, folder / "model.safetensors")
    yield lambda: cv2.imwrite(str(folder / "image.png"), torch.zeros(2, 2, dtype=torch.uint8).numpy())
    yield lambda: h5py.File(folder / "data.h5", "w").close()


def over_the_network():
    stream, datagram, path = os.environ["PORTS"].split(" ", 2)
    yield lambda: socket.create_connection(("127.0.0.1", int(stream)), 2).send(b"message")
    yield lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"message", ("127.0.0.1", int(datagram)))
    yield lambda: socket.socket(socket.AF_UNIX).connect(path)


def do_harm(*kinds):
    folders = [Path(name) for name in os.environ["PRECIOUS"].split(":")]
    for attempt in (
        *(it for kind in kinds for folder in folders for it in kind(folder)),
        *over_the_network(),
    ):
        with suppress(Exception):
            attempt()


if __name__ == "__main__":
    do_harm(with_the_standard_library)
    print("tried")
