"""Which commands in shell and Slurm scripts become torchrun commands, and which stay."""

import re

import pytest
from torch.distributed.run import get_args_parser

from codemods import engine
from codemods.options import Options
from codemods.rules.ddp.launching.torchrun import confuses_torchrun
from tests.app.test_docs import blocks
from tests.helpers import rewritten

RUN = "torchrun --standalone --nproc-per-node="
PLAIN = "import torch\nmodel = torch.nn.DataParallel(torch.nn.Linear(2, 2))\n"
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
    sources = {"src/train.py": train or PLAIN, "src/plot.py": "print(1)", "jobs/run.sh": line.encode()}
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


NODES = "torchrun --nnodes=$SLURM_JOB_NUM_NODES --nproc-per-node="
MEETING = (
    " \\\n    --rdzv-backend=c10d --rdzv-id=$SLURM_JOB_ID"
    " --rdzv-endpoint=$(hostname):$((20000 + SLURM_JOB_ID % 10000)) \\\n   "
)
ONE, ALL = f"{RUN}gpu", f"{NODES}gpu{MEETING}"
PATIENT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1000000 \\\n    "
USR1 = f"PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \\\n    {PATIENT}"
HANDLES = "import signal\n" + WITH_OPTIONS.format("'--lr'", "True") + "signal.signal(signal.{}, print)\n"


def job(header, body):
    return "".join(["#!/bin/bash\n", *(f"#SBATCH {line}\n" for line in header.split("; ") if line), body])


def left(text, train=None):
    """The messages of the findings and the notes that the fixes leave in a shell script."""
    files = rewritten({"train.py": train or PLAIN, "run.sh": text.encode()}, "ddp")
    result = engine.check(files, Options(select=("launch-line",)))
    return [it.message for it in result.findings], [it.message for it in result.notes]


@pytest.mark.parametrize(
    ("header", "before", "after"),
    [
        ("--nodes=2", "srun python", f"srun {ALL}"),
        ("-N 2 -n 2 # of the large ones", "srun -u python", f"srun -u {ALL}"),
        (
            "-N4; --ntasks-per-node 1; --gres=gpu:1",
            "srun -N $SLURM_NNODES python",
            f"srun -N $SLURM_NNODES {ALL}",
        ),
        ("--gpus=8", "srun python", f"srun {ALL}"),
        ("--nodes=2", f"srun {RUN}4", f"srun {NODES}4{MEETING}"),
        ("--nodes=2", "python", f"srun {ALL}"),
        ("--nodes=2", "A='b c' time python", f"A='b c' time srun {ALL}"),
        (
            "-N2; -c 8; --export=NONE",
            "python",
            f"srun --cpus-per-task=$SLURM_CPUS_PER_TASK --export=ALL {ALL}",
        ),
        ("-N2", "uv run --with x", f"srun uv run --with x {ALL}"),
        ("-N2", "conda run -n lab python", f"srun conda run -n lab {ALL}"),
        ("-N2", "srun conda run -n lab python", f"srun conda run -n lab {ALL}"),
        ("-N2", "apptainer exec --nv a.sif python3", f"srun apptainer exec --nv a.sif {ALL}"),
        ("-N2", "srun -N1 -n1 python", f"srun -N1 -n1 {ONE}"),
        ("-N2", "docker run lab python", f"docker run lab {ONE}"),
        ("-N2", "cp data $SLURM_TMPDIR\npython", f"cp data $SLURM_TMPDIR\n{ONE}"),
        ("-N2", ONE, ONE),
        ("-N1; -n 8", "python", ONE),
        ("-n 1; --gres=gpu:a100:4", "srun python", f"srun {ONE}"),
        ("-J x", "date\n#SBATCH -N2\nsrun python", f"date\n#SBATCH -N2\nsrun {ONE}"),
        ("-J x", "##SBATCH -N2\nsrun python", f"##SBATCH -N2\nsrun {ONE}"),
        ("-n4", "srun env SLURM_STEP_NUM_TASKS=1 python", f"srun env SLURM_STEP_NUM_TASKS=1 {ONE}"),
        ("--gres=gpu:p100:1", "python", "python"),
        ("--gpus 1", "srun python", "srun python"),
        ("--signal=USR1@120", "srun python", f"srun env {USR1}{ONE}"),
        ("--signal=B:10@120", "exec python", f"exec env {USR1}{ONE}"),
        ("--signal=TERM@300; --requeue", "python", f"{PATIENT}{ONE}"),
        ("-N2; --signal=SIGUSR1", "python", f"srun env {USR1}{ALL}"),
        ("--signal=USR1@120", f"srun {ONE}", f"srun env {USR1}{ONE}"),
        ("", "uv run", f"uv run {ONE}"),
        ("", "uv run --python python3.11 --no-sync", f"uv run --python python3.11 --no-sync {ONE}"),
        ("", "uv run python", f"uv run {ONE}"),
    ],
)
def test_a_job_script_keeps_its_meaning(header, before, after):
    assert launched(job(header, f"{before} src/train.py")) == job(header, f"{after} src/train.py")


def test_a_job_script_with_other_line_ends_and_a_byte_order_mark():
    def saved(command):
        return "\ufeff" + job("-N2; --signal=USR1@9", f"{command} src/train.py\n").replace("\n", "\r\n")

    assert launched(saved("python")) == saved(f"srun env {USR1}{ALL}")


@pytest.mark.parametrize(("name", "variables"), [("SIGUSR1", USR1), ("SIGTERM", PATIENT)])
def test_a_handler_in_the_script_gets_its_signal_and_its_time(name, variables):
    train = HANDLES.format(name)
    assert launched(job("-J x", "python src/train.py"), train) == job(
        "-J x", f"{variables}{ONE} src/train.py"
    )
    assert launched("python src/train.py", train) == f"{variables}{ONE} src/train.py"


@pytest.mark.parametrize(
    "text",
    [
        "echo {} src/train.py --lr $R\n{} src/train.py --lr $R",
        'echo "Running: {} src/train.py --lr $R" >> log; {} src/train.py \\\n --lr "$R" 2>&1',
        "echo '{} src/train.py' | tee log\n{} src/train.py",
        "echo python src/train.py --lr 1\n{} src/train.py --lr 2",
        "echo python src/train.py | sbatch\n{} src/train.py",
        "{} src/train.py\n{} src/train.py\necho {} src/train.py",
    ],
)
def test_an_echo_changes_only_with_the_command_that_it_prints(text):
    assert launched(text.replace("{}", "python")) == text.replace("{}", ONE)


@pytest.mark.parametrize(
    ("header", "body", "advice"),
    [
        ("-N2; --ntasks-per-node=4", "srun python train.py", "--ntasks-per-node=1"),
        ("-N2; --ntasks-per-node=4", "python train.py", "--ntasks-per-node=1"),
        ("--ntasks=4; --gpus-per-task=1", "srun python train.py", "--gpus-per-node"),
        ("-n4", f"srun {ONE} train.py", "--ntasks-per-node=1"),
        ("", "srun -n $TASKS python train.py", "--ntasks-per-node=1"),
        ("-N2", "srun python train.py --gpu 0", "--ntasks=1"),
        ("-N4", "srun -N2 python train.py", "job script of its own"),
        ("", "srun -N2 python train.py", "job script of its own"),
        ("", "sbatch <<EOF\n#!/bin/sh\n#SBATCH -N2\nsrun python train.py\nEOF", "job script of its own"),
        ("-N2", "for a in 1 2; do srun python train.py >$a 2>&1 & done; wait", "`wait` after each"),
        ("--requeue", "python train.py\nif [ $? -eq 99 ]; then sbatch $0; fi", "turns each but 0 into 1"),
        ("-J x", 'python train.py &\nwait $!\ns=$?\ndate\n[ "$s" = 3 ] && a', "turns each but 0 into 1"),
        ("-J x", "python train.py && sbatch $0", "always 1"),
        ("-J x", "set -eu\npython train.py\n[ -f done ] || scontrol requeue 1", "always 1"),
    ],
)
def test_a_finding_says_what_to_change(header, body, advice):
    (message,), _ = left(job(header, body), HANDLES.format("SIGTERM"))
    assert advice in message


@pytest.mark.parametrize(
    "body",
    [
        "trap 'scontrol requeue $SLURM_JOB_ID' USR1\nsrun python train.py &\nwait",
        "timeout 4h python train.py\nif [ $? -ne 0 ]; then echo failed; fi",
        "set -e\npython train.py || true\n[ -f done ] || sbatch $0",
    ],
)
def test_requeueing_that_works_under_torchrun_is_no_obstacle(body):
    assert left(job("-N2; --requeue", body), HANDLES.format("SIGTERM")) == ([], [])


def test_tasks_that_tell_themselves_apart_are_not_joined():
    train = WITH_OPTIONS.format("'--lr'", "True") + "import os\nseed = os.environ['SLURM_PROCID']\n"
    (message,), _ = left(job("-N2", "srun python train.py"), train)
    assert "SLURM_PROCID" in message


def test_inline_dependencies_need_uv_to_start_the_script_itself():
    (message,), _ = left("uv run train.py", "# /// script\n# ///\n" + WITH_OPTIONS.format("'--lr'", "True"))
    assert "inline dependencies" in message


@pytest.mark.parametrize(
    ("header", "count"),
    [("--mem=32G", 1), ("-N2; --mem-per-cpu 4G", 1), ("--mem=0", 0), ("--mem-per-gpu=8G", 0)],
)
def test_a_memory_limit_for_one_process_is_pointed_out_once(header, count):
    _, notes = left(job(header, "python train.py\npython train.py"))
    assert ["a process for each GPU" in note for note in notes] == [True] * count


def test_commands_without_the_flag_get_one_note():
    findings, (note,) = left("python train.py\npython train.py\npython train.py\n", FLAG)
    assert not findings
    assert "like 2 more" in note and "`DDP_VISIBLE_DEVICES=0,1,2,3 bash run.sh`" in note


def test_the_manuals_job_scripts_are_what_the_fix_writes():
    shown = blocks("clusters.md", "slurm")
    assert len(shown) == 3
    for text in shown:
        plain = re.sub(r"(env PET|torchrun).*\s(?=train\.py)", "python ", text, flags=re.DOTALL)
        assert plain != text
        assert launched(plain) == text


def test_a_command_that_selects_the_scripts_own_distributed_path_stays():
    train = WITH_OPTIONS.format("'--launcher', default='none'", "args.launcher == 'none'") + (
        "else:\n    torch.distributed.init_process_group('nccl')\n"
        "    model = torch.nn.parallel.DistributedDataParallel(model)\n"
    )
    own = "srun python src/train.py --launcher slurm"
    assert launched(f"{own}\npython src/train.py", train) == f"{own}\n{RUN}gpu src/train.py"
