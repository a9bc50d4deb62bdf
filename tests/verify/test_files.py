"""What counts as a difference between two files of results."""

import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy
import torch

from migrate_ddp.verify.training import binaries, tables, texts

ROWS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
WRITERS = {
    "a.npy": np.save,
    "a.npz": lambda path, rows: np.savez_compressed(path, rows=rows.astype(">f8")),
    "a.safetensors": lambda path, rows: safetensors.numpy.save_file({"rows": rows.copy()}, path),
    "a.pkl": lambda path, rows: path.write_bytes(pickle.dumps(rows.tolist())),
    "a.pt": lambda path, rows: torch.save(torch.tensor(rows.copy()), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_arrays_are_compared_by_shape_and_values(tmp_path, name):
    def written(rows):
        WRITERS[name](tmp_path / name, rows)
        return binaries.read(tmp_path / name)

    expected, rounded, flipped, half = map(written, (ROWS, ROWS * 1.000001, ROWS[::-1], ROWS[::2]))
    assert expected.is_understood and expected.digest != rounded.digest
    assert not binaries.fault(expected, rounded) and not binaries.other_values(expected, rounded, 1e-4)
    assert "other values" in binaries.other_values(expected, flipped, 1e-4)
    assert "shape" in binaries.fault(expected, half)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20])
    assert not binaries.read(tmp_path / name).is_understood


def test_a_database_is_measured_by_what_it_holds(tmp_path):
    def written(records):
        (tmp_path / "data.mdb").write_bytes((b"record" * records).ljust(10**5, b"\0"))
        return binaries.read(tmp_path / "data.mdb")

    assert binaries.fault(written(100), written(200)) and not binaries.fault(written(100), written(101))


def test_an_lmdb_is_measured_by_the_records_of_its_last_transaction(tmp_path):
    def written(*records):
        pages = (
            struct.pack("<16xI20xI76xQ16xQ", 0xBEEFC0DE, 4096, count, transaction).ljust(4096, b"\0")
            for transaction, count in enumerate(records)
        )
        (tmp_path / "data.mdb").write_bytes(b"".join(pages))
        return binaries.read(tmp_path / "data.mdb")

    assert "(4,), and had (2,)" in binaries.fault(written(0, 2), written(2, 4))
    assert not binaries.fault(written(0, 2), written(1, 2))


@pytest.mark.parametrize(
    ("name", "expected", "found", "differs"),
    [
        ("a.csv", "id,label\n0,cat\n1,dog\n", "id,label\n0,cat\n1,cat\n", True),
        ("a.csv", "0,3\n1,4\n", "0,2\n1,4\n", True),
        ("a.csv", "p,seconds,when\n0.1234,3.5,10:01\n", "p,seconds,when\n0.1235,9.5,10:02\n", False),
        ("a.txt", "1e-05 2.5\nepoch 1\n", "1e-05 2.7\nepoch 1\n", True),
        ("a.txt", "took 3 s\n", "took 4 s\n", False),
        ("a.json", '[{"box": [1.5, 1e-9]}]', '[{"box": [1.5, 3e-9]}]', False),
        ("a.json", '[{"box": [1.5]}, {"box": [2]}]', '[{"box": [1.5]}]', True),
        ("a.jsonl", '{"n": 1, "time": 5}\n', '{"n": 1, "time": 6}\n', False),
    ],
)
def test_tables_are_compared_cell_by_cell(name, expected, found, differs):
    assert bool(tables.first_difference(name, expected, found, 1e-4)) == differs


def test_a_uuid_in_a_name_is_no_difference():
    names = "run-0b1f8a3e-abcd-4f00-a1b2-00ffee11dd22/log", "run-ffffffff-1a2b-4fed-b000-123456789abc/log"
    assert len(set(map(texts.kind_of_file, names))) == 1
