import pytest
from torch.distributed.run import get_args_parser

from codemods.rules.ddp.launch_lines import confuses_torchrun
from tests.ddp.test_entry_points import script
from tests.helpers import rewritten

RUN = "torchrun --standalone --nproc-per-node="


WITH_OPTIONS = """\
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument({})
args = parser.parse_args()
model = torch.nn.Linear(2, 2)
if {}:
    model = torch.nn.DataParallel(model)
"""
FLAG = WITH_OPTIONS.format("'-p', '--multi-gpu', action='store_true'", "args.multi_gpu")
FIRST_GPU = WITH_OPTIONS.format("'--gpu_ids', default='0'", "',' in args.gpu_ids")
TWO_GPUS = WITH_OPTIONS.format("'--gpus', nargs='+', default=[0, 1]", "len(args.gpus) > 1")


def launched(line, train=None):
    sources = {"src/train.py": train or script(), "src/plot.py": "print(1)", "jobs/run.sh": line.encode()}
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
        ('python src/train.py "$@"', f'{RUN}gpu -- src/train.py "$@"'),
        ("python src/train.py --print=5", f"{RUN}gpu -- src/train.py --print=5"),
        ("python src/train.py --ngpu $N", f"{RUN}$N src/train.py --ngpu $N"),
        ("python src/train.py --gpus '0, 1' 2>&1", f"{RUN}2 src/train.py --gpus '0, 1' 2>&1"),
        ("python src/train.py -n 'a;b' --gpus 0 1", f"{RUN}2 src/train.py -n 'a;b' --gpus 0 1"),
        (
            "python src/train.py --device cuda # --gpus 2,3",
            f"{RUN}gpu src/train.py --device cuda # --gpus 2,3",
        ),
        ('echo "it\'s on"; python src/train.py', f'echo "it\'s on"; {RUN}gpu src/train.py'),
        ("cd /home/me/paper\npython src/train.py", f"cd /home/me/paper\n{RUN}gpu src/train.py"),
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
        "mpiexec -n 2 python src/train.py",
        "export A=1 CUDA_VISIBLE_DEVICES=3\npython src/train.py",
        "CUDA_VISIBLE_DEVICES= python src/train.py",
        "CUDA_VISIBLE_DEVICES=4,5,6,7 python src/train.py --gpus 2,3",
        "for id in 0 1; do python src/train.py --gpu $id & done",
        "(python src/train.py --gpu '1')",
        "python src/train.py --gpus 0 2>log",
        "python src/train.py --device cpu",
        "python src/train.py --no-cuda",
        "cd baseline && python train.py",
    ],
)
def test_stays(line):
    assert launched(line) == line


@pytest.mark.parametrize(
    ("earlier", "count"),
    [
        ("export CUDA_VISIBLE_DEVICES=2,3\n", "2"),
        ("CUDA_VISIBLE_DEVICES=0 python src/plot.py && ", "gpu"),
        ("if a; then export CUDA_VISIBLE_DEVICES=0,1; else\nexport CUDA_VISIBLE_DEVICES=0,1,2; fi\n", "gpu"),
    ],
)
def test_visible_gpus_are_counted_only_where_they_are_certain(earlier, count):
    assert launched(f"{earlier}python src/train.py") == f"{earlier}{RUN}{count} src/train.py"


@pytest.mark.parametrize(
    ("train", "arguments", "start"),
    [
        (FLAG, "", "python"),
        (FLAG, "--multi-gpu --gpu 0", f"{RUN}gpu"),
        (FLAG, "-p", f"{RUN}gpu"),
        (FIRST_GPU, "", "python"),
        (FIRST_GPU, "--gpu_ids 0,1,2", f"{RUN}3"),
        (TWO_GPUS, "", f"{RUN}2"),
        (TWO_GPUS, "--gpus 1", "python"),
    ],
)
def test_the_scripts_defaults_count(train, arguments, start):
    assert launched(f"python src/train.py {arguments}", train) == f"{start} src/train.py {arguments}"


def test_every_option_that_torchrun_may_take_for_its_own_is_shielded():
    parser = get_args_parser()
    own = [
        option for option in parser._option_string_actions if option.startswith("--") and option != "--help"
    ]
    starts = sorted({option[:length] for option in own for length in range(3, len(option))})
    assert [start for start in starts if not confuses_torchrun([start])] == []
    assert parser.parse_args(["--", "train.py", *starts]).training_script_args == starts
