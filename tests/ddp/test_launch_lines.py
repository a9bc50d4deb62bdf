import pytest

from tests.ddp.test_entry_points import script
from tests.helpers import rewritten

RUN = "torchrun --standalone --nproc-per-node="


def launched(line):
    sources = {"src/train.py": script(), "src/plot.py": "print(1)", "jobs/run.sh": line.encode()}
    return rewritten(sources, "ddp")["jobs/run.sh"].decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("python src/train.py --lr 1 | tee log", f"{RUN}gpu src/train.py --lr 1 | tee log"),
        ("cd src && python3 -u train.py", f"cd src && {RUN}gpu train.py"),
        ('nohup python "$ROOT/src/train.py" &', f'nohup {RUN}gpu "$ROOT/src/train.py" &'),
        ("python \\\r\n  ../src/train.py\r\n", f"{RUN}gpu \\\r\n  ../src/train.py\r\n"),
        ("python -m src.train", f"{RUN}gpu -m src.train"),
        (
            "$PYTHON src/train.py",
            "$PYTHON -m torch.distributed.run --standalone --nproc-per-node=gpu src/train.py",
        ),
        ("CUDA_VISIBLE_DEVICES=1,2,3 python src/train.py", f"CUDA_VISIBLE_DEVICES=1,2,3 {RUN}3 src/train.py"),
        ("python src/train.py --gpus 2,3", f"CUDA_VISIBLE_DEVICES=2,3 {RUN}2 src/train.py --gpus 2,3"),
        ("python src/train.py \\\n --ngpu 4", f"{RUN}4 src/train.py \\\n --ngpu 4"),
        ("python src/train.py --log x", f"{RUN}gpu -- src/train.py --log x"),
    ],
)
def test_gets_its_torchrun_form(before, after):
    assert launched(before) == after


@pytest.mark.parametrize(
    "line",
    [
        "python src/plot.py",
        "# python src/train.py",
        "echo python src/train.py",
        "command='time python src/train.py'",
        "export CUDA_VISIBLE_DEVICES=3\npython src/train.py",
        "python src/train.py --gpu_ids 0",
        "python -m torch.distributed.launch src/train.py",
    ],
)
def test_stays(line):
    assert launched(line) == line
