"""Reads and compares the binary files that a run leaves behind, without running any code in them."""

import ast
import hashlib
import json
import math
import pickletools
import struct
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MOST_BYTES = 200_000_000
_MOST_VALUES = 20_000
_LMDB_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_NUMPY_TYPES = dict(zip("f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 b1".split(), "efdbhiqBHIQB", strict=True))  # noqa: SIM905
_SAFETENSORS_TYPES = {"F16": "<e", "F32": "<f", "F64": "<d", "I32": "<i", "I64": "<q"}


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    values: list[float] | None
    """An even sample of them, or None if their type is not known."""


@dataclass(frozen=True)
class Binary:
    digest: bytes
    filled: int
    """The bytes that are not zero, since a database grows within a file of a fixed size."""
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def is_understood(self) -> bool:
        return bool(self.arrays) and all(it.values is not None for it in self.arrays.values())


def read(path: Path) -> Binary:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES)
    arrays = {}
    with suppress(ValueError, SyntaxError, KeyError, TypeError, struct.error, zipfile.BadZipFile):
        arrays = _arrays(path, content)  # a run that is stopped may leave half a file
    return Binary(hashlib.sha256(content).digest(), len(content) - content.count(0), arrays)


def fault(expected: Binary, found: Binary) -> str:
    """How the two differ in size or shape, which no rounding explains."""
    if expected.arrays and found.arrays:
        if expected.arrays.keys() != found.arrays.keys():
            return f"It holds {len(found.arrays)} arrays, and held {len(expected.arrays)} or others."
        for name, array in expected.arrays.items():
            if array.shape != found.arrays[name].shape:
                return f"Its {name} has the shape {found.arrays[name].shape}, and had {array.shape}."
    is_opaque = not (expected.is_understood and found.is_understood)
    if is_opaque and abs(expected.filled - found.filled) > max(100, 0.3 * min(expected.filled, found.filled)):
        return f"It holds {found.filled:,} bytes of data, and held {expected.filled:,}."
    return ""


def other_values(expected: Binary, found: Binary, precision: float) -> str:
    for name, array in expected.arrays.items():
        old, new = array.values or [], found.arrays.get(name, array).values or []
        if len(old) == len(new) and math.dist(old, new) > precision * math.hypot(*old):
            return f"Its {name} has other values."
    return ""


def _arrays(path: Path, content: bytes) -> dict[str, Array]:
    if content.startswith(b"\x93NUMPY"):
        return {"array": _numpy_array(content)}
    if content.startswith(b"PK") and len(content) < _MOST_BYTES:
        return _archived(path)
    if content[16:20] == _LMDB_MAGIC:
        return {"table of records": Array((_count_records(content),), None)}
    if path.suffix == ".safetensors":
        return _safetensors(content)
    return _pickled(content) if path.suffix in (".pkl", ".pickle", ".p") else {}


def _count_records(content: bytes) -> int:
    """An LMDB starts with two meta pages. That of the later transaction holds."""
    page_size = struct.unpack_from("<I", content, 40)[0]
    pages = (struct.unpack_from("<Q16xQ", content, start + 120) for start in (0, page_size))
    return int(max(pages, key=lambda page: page[1])[0])


def _sample(data: bytes, code: str | None) -> list[float] | None:
    if code is None:
        return None
    size = struct.calcsize(code)
    offsets = range(0, len(data) - size + 1, size * (len(data) // size // _MOST_VALUES | 1))
    values = (struct.unpack_from(code, data, offset)[0] for offset in offsets)
    return [float(value) if math.isfinite(value) else 0.0 for value in values]


def _numpy_array(content: bytes) -> Array:
    start, end = content.index(b"{"), content.index(b"\n", 12) + 1
    header = ast.literal_eval(content[start:end].decode())
    kind = str(header["descr"])
    code = _NUMPY_TYPES.get(kind[1:])
    return Array(header["shape"], _sample(content[end:], code and (">" if kind[0] == ">" else "<") + code))


def _archived(path: Path) -> dict[str, Array]:
    """An .npz, or a copy of a checkpoint, whose storages are taken for float32."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            storages = ((name.partition("/")[2], archive.read(name)) for name in names if "/data/" in name)
            return {name: Array((len(data),), _sample(data, "<f")) for name, data in storages}
        return {name[:-4]: _numpy_array(archive.read(name)) for name in names if name.endswith(".npy")}


def _safetensors(content: bytes) -> dict[str, Array]:
    start = 8 + struct.unpack_from("<Q", content)[0]
    found = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            data = content[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            found[name] = Array(tuple(entry["shape"]), _sample(data, _SAFETENSORS_TYPES.get(entry["dtype"])))
    return found


def _pickled(content: bytes) -> dict[str, Array]:
    """Its numbers in their order, and the sizes of the arrays between them."""
    numbers, sizes = [], []
    for operation, value, _ in pickletools.genops(content):
        if "INT" in operation.name or "FLOAT" in operation.name:
            numbers.append(float(value) if math.isfinite(value) else 0.0)  # type: ignore[arg-type]
        elif isinstance(value, bytes | bytearray) and len(value) > 1:
            sizes.append(len(value))
    found = {"list of numbers": Array((len(numbers),), numbers[:: len(numbers) // _MOST_VALUES | 1])}
    return found | ({"array data": Array((len(sizes), sum(sizes)), None)} if sizes else {})
