"""`forking.py PLAN` runs many scripts, alone or as the ranks of a job, and imports torch only once."""

import gc
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401  (the optimizers import it, slowly)

from tests.support.launching import free_port


def become(job, rank, port):
    signal.alarm(120)
    os.chdir(job["folder"])
    Path(f"stdin{rank}").write_text("0.05\n" * (rank == 0))
    for descriptor, stream in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(os.open(f"{stream}{rank}", os.O_RDWR | os.O_CREAT), descriptor)
    if job["ranks"]:
        size, index = str(job["ranks"]), str(rank)
        os.environ.update(RANK=index, LOCAL_RANK=index, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="job")
    os.environ.update(job["variables"])
    sys.argv = job["command"]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    gc.freeze()  # or each child spends a second on collecting torch as it exits
    for job in json.loads(Path(sys.argv[1]).read_text()):
        port, children = free_port(), []
        for rank in range(job["ranks"] or 1):
            children.append(os.fork())
            if children[-1] == 0:
                become(job, rank, port)
                return
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        Path(job["folder"], "codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    main()
