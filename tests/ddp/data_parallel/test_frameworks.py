"""Which scripts with a distributed path of their own are converted, and the edits for other packages."""

import pytest

from codemods import engine
from codemods.options import Options
from codemods.rules.ddp.frameworks.own_path import selects_own_path
from codemods.rules.ddp.scripts.entry_points import entry_points
from codemods.support.own_launch import takes_own_path
from tests.helpers import as_files, findings, project_of, rewritten

SCRIPT = """\
import argparse, os
import torch
import torch.distributed as dist
parser = argparse.ArgumentParser()
{options}
args = parser.parse_args()
{start}
model = torch.nn.DataParallel(net)
"""
LOCAL_RANK = 'parser.add_argument("--local_rank", type=int, default=-1)'
FLAG = 'parser.add_argument("-d", "--ddp", action="store_true")'
INIT = 'dist.init_process_group("nccl")'
DDP = "net = torch.nn.parallel.DistributedDataParallel(net); torch.utils.data.DistributedSampler(data)"


def script(options, start):
    return {"train.py": SCRIPT.format(options=options, start=start).encode()}


def converted(sources):
    after = rewritten(sources, "ddp")
    assert not findings(after, "ddp")
    return after["train.py"].decode()


def notes(sources):
    return [note.message for note in engine.check(as_files(sources), Options(select=("ddp",))).notes]


@pytest.mark.parametrize(
    ("options", "start", "listed"),
    [
        (LOCAL_RANK, f"if args.local_rank != -1: {INIT}", '"--local_rank!=-1"'),
        (LOCAL_RANK, f"if args.local_rank in (-1,) or args.cpu: pass\nelse: {INIT}", '"--local_rank!=-1"'),
        (f"{FLAG}\n{LOCAL_RANK}", f"def start(): {INIT}\nif args.ddp: start()", '"-d", "--ddp"'),
        (FLAG, f"opt = {{}}\nopt['dist'] = args.ddp\nif opt['dist']: {INIT}", '"-d", "--ddp"'),
        (FLAG, "import accelerate\nif args.ddp: accelerate.Accelerator()", '"-d", "--ddp"'),
        (
            'parser.add_argument("--world-size", type=int, default=1)',
            f"args.distributed = args.world_size > 1\nif args.distributed: {INIT}",
            '"--world-size!=1"',
        ),
        ("", f"distributed = False\nif distributed: {INIT}; os.environ['RANK']", '"--local_rank!=-1"'),
        (LOCAL_RANK, f"if cfg.DIST: torch.cuda.set_device(args.local_rank); {INIT}", '"--local_rank!=-1"'),
        (LOCAL_RANK, f"args.local_rank = kept\nif args.local_rank != -1: {INIT}", '"--local_rank!=-1"'),
        ("", f"if settings.local_rank != -1: {INIT}", '"--local_rank!=-1"'),
    ],
)
def test_an_option_that_leads_to_the_own_path_turns_setup_off(options, start, listed):
    assert f"if not ddp.takes_own_path({listed}):\n    ddp.setup()" in converted(script(options, start))


@pytest.mark.parametrize(
    ("options", "start"),
    [
        (LOCAL_RANK, INIT),
        (LOCAL_RANK.replace("-1", "int(os.getenv('LOCAL_RANK', -1))"), f"if args.local_rank != -1: {INIT}"),
        (LOCAL_RANK, f"args.local_rank = int(os.getenv('LOCAL_RANK', -1))\nif args.local_rank != -1: {INIT}"),
        (f"{FLAG}\nparser.set_defaults(ddp=True)", f"if args.ddp: {INIT}"),
        (FLAG, f"if args.ddp or 'RANK' in os.environ: {INIT}"),
        (FLAG.replace("store_true", "store_false"), f"if args.ddp: {INIT}"),
        (FLAG, f"if 'dist' not in opt: opt['dist'] = False\nif opt['dist']: {INIT}"),
        ('parser.add_argument("--do_train", action="store_true")', f"if args.do_train: {INIT}"),
    ],
)
def test_an_own_path_that_torchrun_may_start_is_left_whole(options, start):
    sources = script(options, f"{start}\nif x: {DDP}")
    assert rewritten(sources, "ddp") == sources
    (finding,) = findings(sources, "ddp")
    assert "a distributed path of its own" in finding.message
    assert "Start it with `torchrun --nproc-per-node N" in finding.message


def test_code_of_the_own_path_is_neither_edited_nor_an_obstacle():
    own = f"{INIT}; net = torch.nn.SyncBatchNorm.convert_sync_batchnorm(net); args.n_gpu = 1; os.mkdir('a')"
    start = (
        f"if args.ddp:\n    {own}\nelse:\n    args.n_gpu = torch.cuda.device_count()\nif args.n_gpu > 1: \\"
    )
    result = converted(script(FLAG, start))
    assert own in result
    assert "if args.n_gpu > 1:" in result and "unprefixed" not in result


def test_what_stands_under_the_test_of_the_own_wrap_is_no_obstacle():
    start = f"if args.ddp: {INIT}\nif cuda and rank != -1: {DDP}\nif TEST: torch.nn.SyncBatchNorm(2)"
    converted(script(FLAG, start.replace("TEST", "sync and rank != -1")))
    for test in ("cuda", "sync or rank != -1", "not rank != -1"):
        (finding,) = findings(script(FLAG, start.replace("TEST", test)), "ddp")
        assert "SyncBatchNorm" in finding.message


def test_the_option_of_the_own_path_is_not_forced():
    option = 'parser.add_argument("--distributed_parallel", action="store_true")'
    start = f"if args.distributed_parallel: {INIT}; bare = net.module\nif args.n_gpu > 1: \\"
    assert "if args.distributed_parallel: " in converted(script(option, start))


def test_a_flag_named_distributed_asks_for_data_parallel_where_nothing_else_is_distributed():
    source = "import torch\nif opt['distributed']:\n    net = torch.nn.DataParallel(net)"
    assert "if opt['distributed'] or ddp.is_distributed():" in converted({"train.py": source})


def test_a_complete_own_path_gets_its_command_in_a_note():
    (note,) = notes(script(LOCAL_RANK, f"if args.local_rank != -1: {INIT}; {DDP}"))
    assert "--no-python sh -c 'python train.py --local_rank=$LOCAL_RANK'" in note
    assert not notes(script(LOCAL_RANK, f"if args.local_rank != -1: {INIT}"))


def test_an_own_path_that_is_added_later_gets_its_line():
    files = rewritten(script(FLAG, "pass"), "ddp")
    files["train.py"] = files["train.py"].replace(b"pass", f"if args.ddp: {INIT}".encode())
    assert 'if not ddp.takes_own_path("-d", "--ddp"):\n    ddp.setup()' in converted(files)


def test_a_question_about_ranks_is_reported_if_it_could_get_an_answer():
    tried = f"if args.ddp: {INIT}\ntry: rank = dist.get_rank()\nexcept ValueError: rank = 0"
    assert ["own distributed code" in it.message for it in findings(script(FLAG, tried), "ddp")] == [True]
    files = rewritten(script(FLAG, "pass"), "ddp")
    files["train.py"] = files["train.py"].replace(b"pass", b"use(dist.is_initialized())")
    assert ["own distributed code" in it.message for it in findings(files, "ddp")] == [True]


@pytest.mark.parametrize(
    ("arguments", "is_skipped"),
    [
        ("", False),
        ("--local-rank=0", True),
        ("--local_rank 1", True),
        ("local_rank=1", True),
        ("--local_rank -1", False),
        ("--local_rank=0 --local_rank=-1", False),
        ("--name local_rank", False),
        ("--ddp", True),
        ("--lr 1 --ddp --epochs 2", True),
        ("--ddp_log", False),
    ],
)
def test_takes_own_path(monkeypatch, arguments, is_skipped):
    environment = {"TORCHELASTIC_RUN_ID": "job"}
    monkeypatch.setattr("sys.argv", ["train.py", *arguments.split()])
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", environment)
        assert takes_own_path("--local_rank!=-1", "--ddp") == is_skipped
    assert (not environment) == is_skipped


def test_a_command_can_be_told_to_select_the_own_path():
    files = rewritten(script(LOCAL_RANK, f"if args.local_rank != -1: {INIT}"), "ddp")
    (entry,) = entry_points(project_of(files))
    assert selects_own_path(entry, {"local_rank": "0"})
    assert not selects_own_path(entry, {"local_rank": "-1", "lr": "1"})


def test_a_trainer_gets_its_command_and_no_edit():
    sources = {
        "train.py": "from own import MyTrainer\nMyTrainer(model).train()",
        "own.py": "import transformers\nclass MyTrainer(transformers.Seq2SeqTrainer): ...",
    }
    assert rewritten(sources, "ddp") == as_files(sources)
    (note,) = notes(sources)
    assert "torchrun --nproc-per-node N train.py" in note and "per_device_train_batch_size" in note
    assert not notes({"train.py": "import transformers\nclass Trainer: ...\nTrainer().train()"})


IMPORTS = "import random, torch, wandb, timm, datasets, mmcv\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("config.to_json_file(path)", "ddp.once(config.to_json_file, path)"),
        ("config.to_json_string()", ""),
        ("net.push_to_hub('me/net')", "ddp.once(net.push_to_hub, 'me/net')"),
        ("wandb.login()", "ddp.once(wandb.login)"),
        ("wandb.log(figures)", ""),
        ("timm.utils.update_summary(1, a, b, p)", "ddp.once(timm.utils.update_summary, 1, a, b, p)"),
        ("rows = rows.shuffle(buffer_size=9)", "rows = rows.shuffle(buffer_size=9, seed=ddp.fresh_seed())"),
        ("rows = rows.shuffle(seed=1, buffer_size=9)", ""),
        ("rows = rows.shuffle()", ""),
        ("import tensorflow as tf; rng.shuffle(rows); order = random.shuffle(rows)", ""),
        ("import tensorflow as tf; f = tf.io.gfile.GFile(p, 'rb')", ""),
        (
            "import tensorflow as tf; f = tf.io.gfile.GFile(p, 'wb'); tf.io.gfile.remove(p)",
            "import tensorflow as tf; f = ddp.open_with(tf.io.gfile.GFile, p, 'wb'); "
            "ddp.once(tf.io.gfile.remove, p)",
        ),
        (
            "net = mmcv.parallel.MMDataParallel(net)",
            "net = ddp.over_ranks(mmcv.parallel.MMDataParallel, net)",
        ),
        (
            "rank, _ = mmcv.runner.get_dist_info()",
            "rank, _ = ((0, 1) if ddp.is_distributed() else mmcv.runner.get_dist_info())",
        ),
    ],
)
def test_edits_for_other_packages(before, after):
    result = converted({"train.py": f"{IMPORTS}model = torch.nn.DataParallel(net)\n{before}"})
    assert result.splitlines()[-1] == (after or before)


def test_a_sweep_agent_is_refused():
    (finding,) = findings({"train.py": f"{IMPORTS}torch.nn.DataParallel(net)\nwandb.agent(a, main)"}, "ddp")
    assert "Run `wandb agent` from the shell" in finding.message


@pytest.mark.parametrize("code", ["Wrap(net, device_ids=[0])", "mmcv.runner.EpochBasedRunner(Wrap(net))"])
def test_mmcv_on_one_gpu_is_refused(code):
    source = (
        f"import mmcv\nfrom mmcv.parallel import MMDataParallel\n{code.replace('Wrap', 'MMDataParallel')}"
    )
    (finding,) = findings({"train.py": source}, "ddp")
    assert "--launcher pytorch" in finding.message and not finding.fix


def test_a_flag_switches_another_packages_wrapper_on_too():
    source = "from torch_geometric.nn import DataParallel\nif args.multi_gpu:\n    net = DataParallel(net)"
    expected = "net = ddp.unprefixed(ddp.over_ranks(DataParallel, net), unless=args.multi_gpu)"
    assert expected in converted({"train.py": source})


@pytest.mark.parametrize(
    "flag",
    ["avoid_data_parallel = len(x) < 2", "is_parallel = isinstance(net, torch.nn.DataParallel) and few"],
)
def test_a_flag_that_bypasses_the_wrapper_is_not_forced(flag):
    bypass = f"if {flag.split()[0]}:\n    net.module(x)"
    source = f"import torch\nif args.n_gpu > 1:\n    net = torch.nn.DataParallel(net)\n{flag}\n{bypass}"
    assert bypass in converted({"train.py": source})


def test_a_forward_that_sets_its_mode_is_no_obstacle():
    source = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                self.NAME = x.sum() > 0
                return x
        net = Net()
        torch.nn.DataParallel(net)(x)
        use(net.NAME)
    """
    assert "ddp.parallelize" in converted({"train.py": source.replace("NAME", "training")})
    assert "is set on a replica" in findings({"train.py": source.replace("NAME", "seen")}, "ddp")[0].message


def test_instantiate_reaches_the_projects_classes_but_not_another_distributions():
    saver = "import os\nclass Saver:\n    def save(self): os.mkdir('out')"
    script = "import hydra, torch\ntorch.nn.DataParallel(hydra.utils.instantiate(cfg))"
    sources = {"train.py": script, "saving.py": saver, "other/setup.py": "", "other/saving.py": saver}
    after = rewritten(sources, "ddp")
    assert [b"ddp.once" in after[path] for path in ("saving.py", "other/saving.py")] == [True, False]
