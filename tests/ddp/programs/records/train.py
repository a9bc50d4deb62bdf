"""Every common kind of file, each read back at once, in a folder named after the clock."""

# ruff: noqa: SIM115

import csv
import gzip
import json
import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from datetime import datetime
from io import BytesIO
from os import makedirs as make_folders
from pathlib import Path

import numpy as np
import torch as th
from torch.nn import DataParallel as DP
from torch.nn import Linear

th.set_default_dtype(th.float64)
th.manual_seed(0)
OUT = Path("out")
if OUT.exists():
    shutil.rmtree(OUT)
run = OUT / f"run-{datetime.now():%H%M%S%f}"
run.mkdir(parents=True)
make_folders(run / "weights")
logging.basicConfig(
    level=logging.INFO,
    format="%(message)s",
    handlers=[logging.FileHandler(run / "train.log"), logging.StreamHandler(sys.stdout)],
)


class Tee:
    def __init__(self, path):
        self.terminal, self.file = sys.stdout, open(path, "a")

    def write(self, text):
        self.terminal.write(text)
        self.file.write(text)

    def flush(self):
        self.terminal.flush()
        self.file.flush()
        os.fsync(self.file.fileno())


def save_atomically(state, path):
    draft = path.with_suffix(f".{os.getpid()}")
    th.save(state, draft)
    draft.replace(path)


def keep_last(folder, count):
    for old in sorted(folder.glob("*.pt"))[:-count]:
        old.unlink()


sys.stdout = Tee(run / "stdout.txt")
model = DP(Linear(4, 2).cuda())
optimizer = th.optim.SGD(model.parameters(), lr=0.1)
json.dump({"lr": 0.1}, open(run / "config.json", "w"))
print(json.load(open(run / "config.json")))
table = (run / "metrics.csv").open("w", newline="")
rows = csv.DictWriter(table, ["step", "loss"])
rows.writeheader()
deadline = time.time() + 3600
for step in range(4):
    loss = model(th.randn(5, 4).cuda()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    rows.writerow({"step": step, "loss": f"{loss.item():.8f}"})
    logging.info("step %d loss %.8f", step, loss.item())
    print(step, file=open(run / "steps.txt", "a"))
    save_atomically(model.state_dict(), run / "weights" / f"{step}.pt")
    keep_last(run / "weights", 2)
    if time.time() > deadline:
        break
table.close()
shutil.copy(run / "weights" / "3.pt", run / "best.pt")
model.load_state_dict(th.load(run / "best.pt"))

weight = model.module.weight.detach().cpu().numpy().round(8)
np.save(run / "weight.npy", weight)
np.savetxt(run / "weight.txt", np.load(run / "weight.npy"), fmt="%.6f")
(run / "done.txt").write_text((run / "metrics.csv").read_text()[-12:])
with open(run / "history.pkl", "wb") as file:
    pickle.dump(weight.tolist(), file)
with gzip.open(run / "notes.gz", "wt") as file:
    file.write("zipped")
with gzip.open(run / "notes.gz", "rt") as file:
    assert file.read() == "zipped"
os.remove(run / "notes.gz")

buffer = BytesIO()
th.save(model.state_dict(), buffer)
buffer.seek(0)
model.load_state_dict(th.load(buffer))
with tempfile.TemporaryDirectory(dir=run) as folder:
    th.save(model.state_dict(), os.path.join(folder, "copy.pt"))
    model.load_state_dict(th.load(os.path.join(folder, "copy.pt")))
with tempfile.NamedTemporaryFile("w", dir=run, delete=False) as file:
    file.write("whole")
os.replace(file.name, run / "whole.txt")
print((run / "whole.txt").read_text(), sorted(os.listdir(run)))
sys.stdout.flush()
sys.stdout = sys.stdout.terminal
run.rename(OUT / "final")
