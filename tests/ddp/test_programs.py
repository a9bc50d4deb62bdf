"""Converted programs print and write what the originals do with DataParallel on two virtual GPUs."""

import json
import re

import pytest
import torch

from tests.ddp.outputs import HERE, PATH, results
from tests.helpers import findings, rewritten, write
from tests.support.launching import run, torchrun

PROGRAMS = sorted(folder.name for folder in (HERE / "programs").glob("[a-z]*"))
# These use no GPU where there is none, and then no wrapper either.
ON_THE_CPU = ["inference"]
SHARDED = ["sharded", "captions", "loop_shapes"]


def jobs(name, root):
    program = HERE / "programs" / name
    before = {path.relative_to(program).as_posix(): path.read_bytes() for path in program.rglob("*.py")}
    after = rewritten(before, "ddp", shard=name in SHARDED)
    assert (b"def shards" in b"".join(after.values())) == (name in SHARDED)
    assert not findings(after, "ddp")
    script = next(path for path in before if path.endswith("train.py"))
    # Under torchrun the wraps must be active without the options that ask for several GPUs.
    options = "".join(path.read_text() for path in program.glob("several_gpus.txt")).split()
    runs = {"original": (before, 0, options), "alone": (after, 0, options), "ranks": (after, 2, [])}
    if name in ON_THE_CPU:
        runs["cpu"], runs["original on the cpu"] = runs["ranks"], runs["original"]
    for kind, (files, ranks, arguments) in runs.items():
        variables = {"CUDA_VISIBLE_DEVICES": ""} if kind.endswith("cpu") else {}
        variables["SHARES"] = str(ranks or 1)
        folder = str(write(root / name / kind, files))
        yield {"folder": folder, "ranks": ranks, "command": [script, *arguments], "variables": variables}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    (root / "plan.json").write_text(json.dumps([job for name in PROGRAMS for job in jobs(name, root)]))
    run([HERE / "forking.py", "plan.json"], root, gpus=2, PYTHONPATH=PATH, PYTHONHASHSEED="0")
    return root


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in PROGRAMS for kind in ("alone", "ranks")]
    + [(name, "cpu") for name in ON_THE_CPU],
)
def test_matches_the_original(root, name, kind):
    original = "original on the cpu" if kind == "cpu" else "original"
    expected, actual = results(root / name / original), results(root / name / kind)
    assert sorted(actual) == sorted(expected)
    assert len(expected) > 1
    for key, value in expected.items():
        if key.endswith(".pt"):
            torch.testing.assert_close(actual[key], value, rtol=1e-9, atol=1e-11)
        else:
            assert actual[key] == value, key


UNSEEDED = """
    import os
    import random
    import time

    import numpy as np
    import torch


    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([np.random.rand(), np.random.default_rng().random(), random.random()])


    def reseed(worker):
        np.random.seed(time.time_ns() % 2**31 + os.getpid())


    class Net(torch.nn.Linear):
        def forward(self, x):
            os.write(2, f"chunk of {len(x)}\\n".encode())
            return super().forward(x)


    if __name__ == "__main__":
        random.seed()
        labels = {word: index for index, word in enumerate(set("the quick brown fox jumps over".split()))}
        model = Net(3, 1).double()
        if torch.cuda.device_count() > 1:
            model = torch.nn.DataParallel(model)
        started = time.perf_counter()
        while time.perf_counter() - started < 0.5:
            for batch in torch.utils.data.DataLoader(Noisy(), 4, num_workers=1, worker_init_fn=reseed):
                shift = sum(index * len(word) * ord(word[0]) for word, index in labels.items()) % 7
                model(batch.double() + shift + random.Random().random()).sum().backward()
        print("done")
"""


def test_an_unseeded_program_keeps_its_ranks_together_under_torchrun(tmp_path):
    write(tmp_path, rewritten({"train.py": UNSEEDED}, "ddp"))
    # `--log` abbreviates two of torchrun's own options, which is why launch lines may need the `--`.
    result = run([*torchrun(2), "--", "train.py", "--log", "x"], tmp_path)
    assert result.stdout == "done\n"
    assert set(re.findall(r"chunk of (\d)", result.stderr)) == {"2"}
