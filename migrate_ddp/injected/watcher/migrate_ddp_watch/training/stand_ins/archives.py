"""The files of CIFAR, MNIST and STL-10, at their real sizes, since scripts split them by fixed numbers.

torchvision's classes, their subclasses and copies of them all call `check_integrity(path)` and then
`open(path)`. So those two are patched, and nothing is written to the data's folder.
"""

from __future__ import annotations

import builtins
import os
import pickle
import re
import struct
import sys
import tempfile
import traceback
from typing import Any, Callable

from ...hooks import Function, after_import, wrap
from .. import trace
from .noise import pixels

_promised: dict[str, Callable[[str], bytes]] = {}


def install() -> None:
    name = "torchvision.datasets.utils"
    after_import(name, lambda: wrap(sys.modules[name], "check_integrity", _check_integrity))


def _cifar10(name: str) -> bytes:
    if name == "batches.meta":
        return pickle.dumps({"label_names": _class_names(10)})
    return pickle.dumps({"data": pixels(name, 10_000, 3072), "labels": _labels(10_000, 10)})


def _cifar100(name: str) -> bytes:
    if name == "meta":
        return pickle.dumps({"fine_label_names": _class_names(100), "coarse_label_names": _class_names(20)})
    count = 50_000 if name == "train" else 10_000
    labels = {"fine_labels": _labels(count, 100), "coarse_labels": _labels(count, 20)}
    return pickle.dumps({"data": pixels(name, count, 3072), **labels})


def _mnist(name: str) -> bytes:
    count = 60_000 if name.startswith("train") else 10_000
    if "labels" in name:
        return struct.pack(">2i", 0x801, count) + bytes(_labels(count, 10))
    return struct.pack(">4i", 0x803, count, 28, 28) + bytes(pixels(name, count * 28 * 28))


def _stl10(name: str) -> bytes:
    count = 8000 if name.startswith("test") else 5000  # the real unlabelled part takes 2.7 GB
    if name.endswith("_y.bin"):
        return bytes(label + 1 for label in _labels(count, 10))
    return bytes(pixels(name, count * 3 * 96 * 96))


def _labels(count: int, classes: int) -> list[int]:
    return [index % classes for index in range(count)]


def _class_names(count: int) -> list[str]:
    return [f"class_{index}" for index in range(count)]


_FILES = {
    r"cifar-10-batches-py/(data_batch_\d|test_batch|batches\.meta)": ("CIFAR-10", _cifar10),
    r"cifar-100-python/(train|test|meta)": ("CIFAR-100", _cifar100),
    r"raw/(train|t10k)-(images-idx3|labels-idx1)-ubyte": ("MNIST", _mnist),
    r"stl10_binary/(train|test|unlabeled)_[Xy]\.bin": ("STL-10", _stl10),
}


def _check_integrity(check: Function, fpath: Any, *args: Any, **kwargs: Any) -> Any:
    path = os.path.abspath(fpath)
    for pattern, (title, content) in _FILES.items():
        if re.search(f"/{pattern}$", path) and _is_missing(os.path.dirname(path)):
            if not _promised:
                wrap(builtins, "open", _open)
            _promised[path] = content
            trace.fact("stand-in", what=f"random images for {title}")
            return True
    return check(fpath, *args, **kwargs)


def _is_missing(folder: str) -> bool:
    """False for a partial copy, for an archive that is yet to be unpacked, and where a download may work."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if trace.REQUEST["network"] and "download" in callers:
        return False
    is_packed = os.path.exists(f"{folder.replace('-batches-py', '-python')}.tar.gz")
    return not (is_packed or (os.path.isdir(folder) and os.listdir(folder)))


def _open(open_file: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    path = os.path.abspath(file) if isinstance(file, (str, os.PathLike)) else ""
    if path not in _promised:
        return open_file(file, *args, **kwargs)
    # A real file, since `numpy.fromfile` needs one.
    descriptor, name = tempfile.mkstemp(dir=trace.REQUEST["folder"])
    os.unlink(name)
    stream = open_file(descriptor, "r+b")
    stream.write(_promised[path](os.path.basename(path)))
    stream.seek(0)
    return stream
