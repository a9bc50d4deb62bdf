"""Which scripts for one GPU are converted, and where `distribute` goes."""

import re
from inspect import cleandoc
from textwrap import indent

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import as_files, findings, rewritten

HEAD = """import torch
from torch import nn, optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 2)
        self.scale = torch.ones(2).cuda()

    def forward(self, x):
        self.features = self.body(x * self.scale)
        return self.head(self.features)

"""
PLAIN = "optimizer = optim.SGD(model.parameters(), 0.1)"


def script(code=PLAIN):
    body = f"model = Net().cuda()\n{cleandoc(code)}\nmodel(x).sum().backward()\nprint(model.features)\n"
    return (
        f'{HEAD}\ndef main(args, x):\n{indent(body, "    ")}\n\nif __name__ == "__main__":\n    main(1, 2)\n'
    )


def converted(code, **others):
    sources = {"train.py": script(code), **{f"{name}.py": text for name, text in others.items()}}
    files = rewritten(sources, single_gpu=True)
    assert not findings(files)
    return {path: content.decode() for path, content in files.items()}


def notes(sources, **options):
    return [it.message for it in engine.check(as_files(sources), Options(**options)).notes]


@pytest.mark.parametrize(
    ("code", "line_below"),
    [
        (PLAIN, PLAIN),
        ("opt = getattr(optim, args.name)(filter(wanted, model.parameters()))", "opt = "),
        ("optimizer = optim.Adam(lr=args.lr, params=model.head.parameters())", "optimizer = "),
        (
            "o = optim.Adam([{'params': model.body.parameters()}, {'params': model.head.parameters()}])",
            "o = ",
        ),
        (
            "from timm.optim import create_optimizer\noptimizer = create_optimizer(args, model)",
            "optimizer = ",
        ),
        (
            """
            groups = []
            for name, weight in model.named_parameters():
                groups.append({"params": weight})
            optimizer = optim.AdamW(groups)
            """,
            "for name",
        ),
        (
            """
            groups = []
            for layer in model.children():
                groups += list(layer.parameters())
            optimizer = optim.AdamW(groups)
            """,
            "for layer",
        ),
        (
            """
            if args.name == "adam":
                optimizer = optim.Adam(model.parameters())
            else:
                optimizer = optim.SGD(model.parameters(), 0.1)
            """,
            "if args.name",
        ),
        (f"teacher = Net()\nprint(sum(p.numel() for p in teacher.parameters()))\n{PLAIN}", PLAIN),
    ],
)
def test_the_trained_model_is_distributed_once(code, line_below):
    after = converted(code)["train.py"]
    assert re.findall(r"ddp\.distribute\((.*)\)\n", after) == ["model"]
    assert f"ddp.distribute(model)\n    {line_below}" in after and "ddp.setup()" in after


def test_a_model_that_exists_in_one_branch_is_distributed_there():
    code = f"{PLAIN}\nif args.gan:\n    critic = Net()\n    optimizer_d = optim.Adam(critic.parameters())"
    assert "critic = Net()\n        ddp.distribute(critic)\n" in converted(f"\n{code}")["train.py"]


def test_an_optimizer_from_another_file():
    tools = "import torch\ndef build(net):\n    return torch.optim.SGD(net.parameters(), 0.1)"
    after = converted("from tools import build\noptimizer = build(model)", tools=tools)
    assert "ddp.distribute(net)" in after["tools.py"] and "distribute" not in after["train.py"]


def test_the_model_is_left_as_it_is_since_nothing_replicates_it():
    assert HEAD.partition("\n\n\n")[2] in converted(PLAIN)["train.py"]


@pytest.mark.parametrize(
    ("collate", "helper"), [("", "ddp.shards("), (", collate_fn=pad", "ddp.DataLoader(")]
)
def test_each_sample_is_loaded_once(collate, helper):
    loop = f"for batch in torch.utils.data.DataLoader(args, num_workers=4{collate}):\n    model(batch.cuda())"
    after = rewritten({"train.py": script(f"\n{PLAIN}\n{loop}")}, single_gpu=True, shard_new=True)
    assert re.findall(r"ddp\.(?:shards|DataLoader)\(", after["train.py"].decode()) == [helper]


def test_without_the_option_there_is_only_a_note():
    result = engine.rewrite(as_files({"train.py": script()}), Options(select=("ddp",)))
    assert not (result.steps or result.remaining or result.entry_points or result.training_scripts)
    assert ["--single-gpu" in it.message for it in result.notes] == [True]


@pytest.mark.parametrize("more", ["model = nn.DataParallel(model)", "torch.distributed.init_process_group()"])
def test_a_script_for_several_gpus_is_not_its_business(more):
    sources = {"train.py": script(f"{PLAIN}\n{more}")}
    assert not findings(sources, "single-gpu", single_gpu=True)
    assert not any("--single-gpu" in it for it in notes(sources))


@pytest.mark.parametrize(
    ("code", "says"),
    [
        (f"{PLAIN}\nmodel.head.weight.register_hook(clip)", "it has a gradient hook"),
        (f"{PLAIN}\ntorch.autograd.grad(loss, model.parameters())", "`autograd.grad` on parameters"),
        (f"{PLAIN}\nimport sqlite3\nsqlite3.connect('runs.db')", "every rank would write"),
        ("print(args)", "no model was found"),
    ],
)
def test_what_cannot_be_kept_is_refused(code, says):
    result = engine.rewrite(as_files({"train.py": script(code)}), Options(select=("ddp",), single_gpu=True))
    assert not (result.steps or result.training_scripts)
    [finding] = result.remaining
    assert finding.message.startswith("train.py stays on one GPU") and says in finding.message


def test_code_that_a_data_parallel_script_shares_is_refused():
    tools = "import torch\ndef build(net):\n    return torch.optim.SGD(net.parameters(), 0.1)"
    code = "from tools import build\noptimizer = build(model)"
    several = script(f"{code}\nmodel = nn.DataParallel(model)")
    sources = {"train.py": script(code), "several.py": several, "tools.py": tools}
    [finding] = findings(sources, "single-gpu", single_gpu=True)
    assert "several.py runs this code too" in finding.message and not finding.fix


def test_a_converted_script_is_kept_safe_without_the_option():
    files = converted(PLAIN)
    files["train.py"] = files["train.py"].replace("print(model.features)", "torch.save(model, 'a')")
    after = rewritten({path: text.encode() for path, text in files.items()})
    assert b"ddp.save(model, 'a')" in after["train.py"] and after["train.py"].count(b"distribute") == 1


def test_a_script_that_only_predicts_is_left_alone():
    solver = f"from torch import optim\nclass Solver:\n    def build(self, model):\n        {PLAIN}"
    predict = "from solver import Solver\nif __name__ == '__main__':\n    Solver().predict()\n"
    after = converted("from solver import Solver\nSolver().build(model)", solver=solver, predict=predict)
    assert "ddp.setup()" in after["train.py"] and after["predict.py"] == predict


def test_a_model_that_is_named_by_hand_is_enough():
    after = converted("import ddp_support\nddp_support.distribute(model)")
    assert ".setup()" in after["train.py"] and "def distribute(" in after["ddp_support.py"]


def test_the_ignore_comment_leaves_a_model_alone():
    sources = {"train.py": script(f"{PLAIN}  # migrate-ddp: ignore[single-gpu]")}
    assert not findings(sources, "ddp", single_gpu=True) and not notes(sources)
