"""Which scripts are converted, where they set up, and what keeps one from being converted."""

import json

import pytest

from tests.helpers import as_files, findings, rewritten

SCRIPT = """\
import torch
from torch import nn


def main():
    model = nn.DataParallel(nn.Linear(2, 2))
    {line}
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
"""
FACTORY = "import torch\ndef wrap(net):\n    return torch.nn.DataParallel(net)\n"


def script(line="pass"):
    return SCRIPT.format(line=line)


def is_unchanged(sources):
    return rewritten(sources, "ddp") == as_files(sources)


def test_a_quiet_script_sets_up_in_its_main_block():
    result = rewritten({"train.py": script()}, "ddp")["train.py"].decode()
    assert 'if __name__ == "__main__":\n    ddp.setup()\n    main()' in result


def with_import(line):
    sources = {"train.py": '"""Trains."""\nimport os\nimport outer\n' + script(), "outer.py": "import inner"}
    inner = f"import logging, os, random, torch\n{line}"
    return rewritten({**sources, "inner.py": inner}, "ddp")["train.py"].decode()


@pytest.mark.parametrize(
    "line",
    [
        "print('hello')",
        "X = torch.rand(2)",
        "random.seed(1)",
        "X = torch.ones(2).cuda()",
        "X = torch.tensor(1, device='cuda')",
        "X = torch.nn.Linear(2, 2)",
        "logging.basicConfig()",
        "DEVICE = 'cuda:0'",
        "def prepare():\n    os.mkdir('out')\nprepare()",
        "def log():\n    return logging.StreamHandler()\nLOG = log()",
    ],
)
def test_setup_goes_above_the_imports_if_one_needs_the_job(line):
    start = '"""Trains."""\nimport ddp_support as ddp\n\nddp.setup(__name__)\n\nimport os\n'
    assert with_import(line).startswith(start)


@pytest.mark.parametrize(
    "line",
    [
        "GPU = torch.cuda.is_available()",
        "DEVICE = torch.device('cuda' if torch.cuda.device_count() > 0 else 'cpu')",
        "LOSS = torch.nn.CrossEntropyLoss()",
        "LOG = logging.getLogger()",
        "if missing:\n    print('Install it.')\n    raise ImportError",
        "def table():\n    return torch.zeros(2)\nTABLE = table()",
    ],
)
def test_other_imports_do_not_move_it(line):
    assert "    ddp.setup()\n    main()" in with_import(line)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("import os\nimport torch", "import os\nimport torch\n{}"),
        (
            "import torch\nmatplotlib.use('Agg')\nimport os",
            "import torch\nmatplotlib.use('Agg')\nimport os\n{}",
        ),
        ("import torch\nimport loud", "{}import torch\nimport loud\n"),
        ("from __future__ import division\nimport loud", "from __future__ import division\n{}import loud\n"),
        ("import comet_ml\nimport os\nimport loud", "import comet_ml\n{}import os\nimport loud\n"),
        (
            "import os\nos.environ['A'] = '1'\nimport loud",
            "import os\nos.environ['A'] = '1'\n{}import loud\n",
        ),
    ],
)
def test_setup_is_a_paragraph_below_what_must_come_first(head, expected):
    sources = {"train.py": f"{head}\nfit(torch.nn.DataParallel(net))", "loud.py": "print(1)"}
    sources["train.py"] = sources["train.py"].replace("import loud", "import loud, torch")
    result = rewritten(sources, "ddp")["train.py"].decode().replace("loud, torch", "loud")
    assert result.partition("fit(")[0] == expected.format("import ddp_support as ddp\n\nddp.setup()\n\n")


def test_an_installed_command_sets_up_in_its_function():
    sources = {
        "pyproject.toml": '[project]\n[project.scripts]\nfit = "lab.cli:main"',
        "lab/__init__.py": "",
        "lab/cli.py": script().partition("if __name__")[0],
    }
    assert b"def main():\n    ddp.setup()\n" in rewritten(sources, "ddp")["lab/cli.py"]


def test_a_wrap_is_found_through_a_package_that_renames_it():
    sources = {
        "lab/__init__.py": "from .wrapping import wrap as spread",
        "lab/wrapping.py": FACTORY,
        "train.py": "import lab\nfit(lab.spread(net))",
    }
    assert b"ddp.setup()" in rewritten(sources, "ddp")["train.py"]


def test_files_of_a_package_that_is_put_on_the_path_are_reached():
    sources = {
        "core/__init__.py": "",
        "core/wrapping.py": FACTORY + "print('loaded')",
        "train.py": "import sys\nsys.path.append('core')\nimport wrapping\nfit(wrapping.wrap(net))",
    }
    result = rewritten(sources, "ddp")
    assert result["train.py"].index(b"ddp.setup()") < result["train.py"].index(b"import wrapping")
    assert b"ddp.parallelize" in result["core/wrapping.py"]


def test_a_package_on_the_path_may_hide_a_file_beside_the_script():
    sources = {
        "core/__init__.py": "",
        "core/tools.py": "import os\nos.mkdir('out')",
        "tools.py": "",
        "train.py": "import sys\nsys.path.insert(\n    0, 'core'\n)\nimport tools\n" + script(),
    }
    assert b"ddp.once(os.mkdir" in rewritten(sources, "ddp")["core/tools.py"]


@pytest.mark.parametrize(("prefix", "exports"), [("data.", "from .sets import Faces"), ("data.sets.", "")])
def test_what_eval_can_name_is_reached(prefix, exports):
    sources = {
        "data/__init__.py": exports,
        "data/sets.py": "import os\nclass Faces:\n    def report(self):\n        os.mkdir('out')",
        "train.py": "import data.sets\n" + script(f"eval('{prefix}' + name)().report()"),
    }
    assert b"ddp.once(os.mkdir" in rewritten(sources, "ddp")["data/sets.py"]


def test_only_scripts_that_reach_a_wrap_are_converted():
    sources = {
        "shared.py": FACTORY + "def store(x):\n    torch.save(x, 'x.pt')",
        "train.py": "from shared import store, wrap\nstore(wrap(net))",
        "prepare.py": "import os\nfrom shared import store\nos.mkdir('data')\nstore(1)",
    }
    result = rewritten(sources, "ddp")
    assert b"ddp.setup()" in result["train.py"]
    assert b"ddp.save(" in result["shared.py"]
    assert result["prepare.py"] == as_files(sources)["prepare.py"]


@pytest.mark.parametrize(
    "sources",
    [
        {"train.py": script().replace("nn.DataParallel", "nn.parallel.DistributedDataParallel")},
        {"train.py": script().replace("nn.DataParallel", "nn.Sequential")},
        {"tests/test_fit.py": "import pytest\n" + script()},
        {
            "fit.ipynb": json.dumps(
                {"cells": [{"cell_type": "code", "source": [script()], "outputs": []}], "nbformat": 4}
            )
        },
    ],
    ids=["DDP", "no wrap", "test", "notebook"],
)
def test_left_alone(sources):
    assert is_unchanged(sources)
    assert not findings(sources, "ddp")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model = nn.SyncBatchNorm.convert_sync_batchnorm(model)", "SyncBatchNorm"),
        ("import os; use(int(os.environ.get('WORLD_SIZE', 1)))", "own distributed code"),
        ("local_rank == -1 or torch.distributed.init_process_group('nccl')", "distributed path of its own"),
        ("import sqlite3; sqlite3.connect('runs.db')", "every rank would write"),
        ("model.module.register_forward_hook(lambda m, i, out: seen.append(out))", "only its own chunk"),
        ("import subprocess; job = subprocess.Popen(command); job.wait()", "start this process"),
        ("import os; os.open('log', os.O_WRONLY | os.O_APPEND)", "every rank would write"),
        ("from encoding.parallel import DataParallelModel; DataParallelModel(model)", "another package"),
    ],
)
def test_an_obstacle_keeps_the_whole_script_and_says_why(line, reason):
    sources = {"train.py": script(line)}
    assert is_unchanged(sources)
    (finding,) = findings(sources, "ddp")
    assert (finding.line, finding.fix) == (7, None)
    assert "train.py keeps DataParallel" in finding.message
    assert reason in finding.message and "# migrate-ddp: ignore[data-parallel]" in finding.message
    silenced = {"train.py": script(f"{line}  # migrate-ddp: ignore[data-parallel]")}
    assert b"ddp.setup()" in rewritten(silenced, "ddp")["train.py"]


def test_state_that_a_replica_loses_is_an_obstacle():
    source = """
        import torch

        class Net(torch.nn.Linear):
            def forward(self, x):
                self.penalty = super().forward(x).abs().mean()
                return super().forward(x)

        model = torch.nn.DataParallel(Net(2, 2))
        (model(torch.ones(4, 2)).sum() + model.module.penalty).backward()
    """
    assert is_unchanged({"train.py": source})
    (finding,) = findings({"train.py": source}, "ddp")
    assert (finding.line, finding.fix) == (5, None)


def test_a_blocked_script_is_still_reported_after_its_shared_wrap_is_converted():
    sources = {
        "shared.py": FACTORY,
        "train.py": "from shared import wrap\nfit(wrap(net))",
        "sweep.py": "import sqlite3\nfrom shared import wrap\nfit(wrap(net), sqlite3.connect('a.db'))",
    }
    result = rewritten(sources, "ddp")
    assert b"ddp.parallelize" in result["shared.py"]
    assert result["sweep.py"] == as_files(sources)["sweep.py"]
    assert [(finding.path, finding.fix) for finding in findings(result, "ddp")] == [("sweep.py", None)]


def test_a_wrap_that_no_script_runs_is_reported():
    (finding,) = findings({"lab/wrapping.py": FACTORY}, "ddp")
    assert "no script" in finding.message


def test_an_ignore_comment_on_the_wrap_keeps_data_parallel():
    assert is_unchanged({"train.py": script().replace("2))", "2))  # migrate-ddp: ignore")})


def test_a_write_added_after_the_conversion_is_found():
    files = rewritten({"train.py": script()}, "ddp")
    files["train.py"] = files["train.py"].replace(b"pass", b"open('log', 'a').write('x')")
    assert [finding.message for finding in findings(files, "ddp")] == [
        "Under torchrun, every rank would write this."
    ]
    assert b"ddp.once(lambda: open('log', 'a').write('x'))" in rewritten(files, "ddp")["train.py"]


def test_synchronised_batchnorm_that_is_not_in_the_repository():
    source = "from sync_batchnorm import DataParallelWithCallback\nfit(DataParallelWithCallback(net, [0, 1]))"
    result = rewritten({"train.py": source}, "ddp")["train.py"]
    assert b"ddp.synchronized(DataParallelWithCallback, net, [0, 1])" in result


def test_line_ends_and_tabs_stay():
    clean = script("if wanted:\n        import subprocess; subprocess.Popen(x)")
    expected = rewritten({"train.py": clean.encode()}, "ddp")["train.py"]

    def as_saved(text):
        return b"\xef\xbb\xbf" + text.replace(b"    ", b"\t").replace(b"\n", b"\r\n")

    assert rewritten({"train.py": as_saved(clean.encode())}, "ddp")["train.py"] == as_saved(expected)


def test_setup_stays_below_the_change_to_the_path_that_the_support_file_needs():
    sources = {
        "lab/wrapping.py": FACTORY,
        "tools/loud.py": "print(1)",
        "tools/train.py": "import os, sys\nimport loud\nsys.path.append('.')\n"
        "from lab.wrapping import wrap\nfit(wrap(net))",
    }
    lines = rewritten(sources, "ddp")["tools/train.py"].decode().splitlines()
    path = next(index for index, line in enumerate(lines) if "__file__" in line)
    assert lines[path + 1 : path + 6] == ["import ddp_support as ddp", "", "ddp.setup()", "", "import loud"]


def test_a_wrap_in_a_process_that_is_started_through_partial_is_an_obstacle():
    start = "import functools, multiprocessing\n    multiprocessing.Process(target=functools.partial(main))\n"
    [finding] = findings({"train.py": script().removesuffix("main()\n") + start}, "ddp")
    assert (finding.fix, "another process" in finding.message) == (None, True)


def test_a_branch_for_being_imported_is_no_main_block():
    source = script().replace("def main", 'if __name__ != "__main__":\n    import extras\n\n\ndef main')
    assert b'== "__main__":\n    ddp.setup()' in rewritten({"train.py": source}, "ddp")["train.py"]


def test_a_file_whose_name_ends_like_the_support_files_is_not_taken_for_an_old_one():
    files = {"train.py": script("model.cuda(0)"), "test_ddp_support.py": "def setup(module): ..."}
    assert b"model.cuda(ddp.own_device(0))" in rewritten(files, "ddp")["train.py"]


def test_a_script_that_never_trains_is_converted_if_a_flag_can_also_lead_to_its_wrap():
    source = "import torch\nif opt.is_train or opt.multi_gpu:\n    net = torch.nn.DataParallel(net)\nnet(x)"
    assert b"ddp.setup()" in rewritten({"score.py": source}, "ddp")["score.py"]
