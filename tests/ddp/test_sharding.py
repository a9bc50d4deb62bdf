"""Which loops are sharded, and the look-alikes that would train something else if they were."""

from inspect import cleandoc
from textwrap import indent

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import findings, rewritten

SCRIPT = """\
import random, torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.data import DataLoader
from tqdm import tqdm
model = nn.DataParallel(nn.Linear(4, 4))
criterion = nn.CrossEntropyLoss()
loader = DataLoader(load(), 8)
def train():
{}
train()
"""
LOOP = """
    for x, y in loader:
        out = model(x)
        loss = criterion(out, y)
        loss.backward()
"""


def script(*edits):
    loop = cleandoc(LOOP)
    for old, new in edits:
        assert old in loop
        loop = loop.replace(old, new)
    return {"train.py": SCRIPT.format(indent(loop, "    ")).encode()}


def before_model(*lines):
    return "out = ", "\n    ".join([*lines, "out = "])


def before_loss(*lines):
    return "loss = ", "\n    ".join([*lines, "loss = "])


def afterwards(*lines):
    return "loss.backward()", "\n    ".join(["loss.backward()", *lines])


def sharded(*edits):
    files = rewritten(script(*edits), "ddp", shard=True)
    assert not findings(files, "ddp", shard=True)
    return files["train.py"].decode()


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (before_model("x, y = Variable(x.cuda()), y.to('cuda').long()"), "shards.run(model, x)"),
        (before_model("if torch.cuda.is_available():", "    x = x.cuda()"), "x = x.cuda()"),
        (before_model("x = x.view(x.size(0), -1) / 255"), "x.view(x.size(0), -1)"),
        (before_model("if len(x) < 2:", "    continue"), "len(shards.sized(x))"),
        (("model(x)", "model(x, x.size(0), mode='a')"), "run(model, x, shards.sized(x).size(0), mode='a')"),
        (("(out, y)", "(out.view(-1, out.size(-1)), y.view(-1))"), "criterion, out.view(-1, out.size(-1)),"),
        (("criterion(out, y)", "F.mse_loss(out[:, 0], y, reduction='sum') / len(y)"), "len(shards.sized(y))"),
        (("criterion(out, y)", "F.nll_loss(F.log_softmax(out, dim=1), y)"), "shards.loss(F.nll_loss, F.log"),
        (("x, y in loader", "i, (x, y) in enumerate(tqdm(loader), 1)"), "enumerate(tqdm(shards), 1)"),
        (("for x, y in loader", "bar = tqdm(loader)\nfor x, y in bar"), "model)\n    bar = tqdm(shards)"),
        (("x, y in loader:", "pair in loader:\n    x, y = [t.cuda() for t in pair]"), "shards.loss("),
        (("loss.backward()", "scaler.scale(loss + 0.1 * penalty(model)).backward()"), "shards.loss("),
        (
            afterwards("show(out[0], x.shape[1], x.device)"),
            "(shards.whole(out)[0], x.shape[1], x.device)",
        ),
        (afterwards("print(f'{y}')"), "print(f'{shards.whole(y)}')"),
        (before_model("x = x.view(-1, 4)"), "shards.run(model, x)"),
        (before_loss("right = (out.argmax(1) == y).sum()"), "shards.whole(out).argmax(1) == shards.whole(y)"),
        (("loss = criterion(out, y)\n    loss.", "criterion(out.logits, y)."), "out.logits, y).backward()"),
        (("x, y in loader:", "b in loader:\n    x, y = tuple(t.cuda() for t in b)"), "shards.loss("),
        (afterwards("shards = 3"), "shards2.run(model, x)"),
    ],
)
def test_shards(edit, expected):
    assert expected in sharded(edit)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (before_model("x = 0.5 * x + 0.5 * x[torch.randperm(8)]"), "not just part of the batch"),
        (before_model("x = x - x.mean()"), "not just part of the batch"),
        (before_model("x = x / x.max().item()"), "not just part of the batch"),
        (before_model("x = x + torch.randn(8, 4)"), "not just part of the batch"),
        (before_model("x = x.transpose(0, 1)"), "not just part of the batch"),
        (before_model("x = x[:4]"), "not just part of the batch"),
        (before_model("x = Variable(x, requires_grad=True)"), "not just part of the batch"),
        (before_model("x[0] = 0"), "before the loss"),
        (before_model("augment(x)"), "before the loss"),
        (before_loss("out.clamp_(0, 1)"), "before the loss"),
        (("(out, y)", "(out.softmax(0), y)"), "not one of torch's per-sample losses"),
        (("(out, y)", "(out[0], y)"), "not one of torch's per-sample losses"),
        (("(out, y)", "(out.squeeze(), y)"), "not one of torch's per-sample losses"),
        (("(out, y)", "(out @ out.T, y)"), "not one of torch's per-sample losses"),
        (("criterion(out, y)", "contrastive(out, y)"), "not one of torch's per-sample losses"),
        (("criterion(out, y)", "F.l1_loss(out, y, reduction='none').max()"), "not one of torch's per-sample"),
        (("loss.backward()", "(loss + dice(out, y)).backward()"), "also depends on `out`"),
        (("out = model(x)", "net = model\n    out = net(x)"), "chosen inside the loop"),
        (("loss.backward()", "other.backward()"), "does not come from a per-sample loss"),
        (("loss.backward()", "if training:\n        loss.backward()"), "may also evaluate"),
        (("backward()", "backward(create_graph=True)"), "plain `backward()`"),
        (("loss.backward()", "out.register_hook(clip)\n    loss.backward()"), "its gradient is used"),
        (("out = model(x)", "for _ in range(2):\n        out = model(x)"), "inner loop"),
        (("x, y in loader:", "b in loader:\n    x = y = b.cuda()\n    first = b[0]"), "before the loss"),
        (afterwards("later(lambda: out)"), "cannot be put together"),
        (("loss.backward()", "loss.backward()\nprint(out)"), "cannot be put together"),
        (("in loader", "in DataLoader(load(), 8, collate_fn=pad)"), "not from a loader"),
        (("in loader", "in prefetch(loader)"), "not from a loader"),
    ],
)
def test_stays_exact(edit, reason):
    files = rewritten(script(edit), "ddp", shard=True)
    assert files == rewritten(script(edit), "ddp")
    assert [reason in finding.message for finding in findings(files, "ddp", shard=True)] == [True]


@pytest.mark.parametrize(
    ("fields", "later", "expected"),
    [
        ("b[0], b[1]", "show(b[1])", "show(shards.whole(b[1]))"),
        ("b, b", "show(b[0])", "show(shards.whole(b)[0])"),
        ("b['x'], b['y']", "show(b['y'])", "show(shards.whole(b['y']))"),
        ("b['x'], b['y']", "b['y'] = 0; show(b['y'])", "show(shards.whole(b)['y'])"),
    ],
)
def test_gathers_a_field_alone_only_if_it_is_one_and_stays_as_it_is(fields, later, expected):
    x, y = fields.split(", ")
    edits = ("x, y in", "b in"), ("(x)", f"({x})"), ("out, y", f"out, {y}"), afterwards(later)
    assert expected in sharded(*edits)


@pytest.mark.parametrize(
    ("line", "is_sharded"),
    [
        ("self.visits[i] += 1", False),
        ("self.seen.append(i)", False),
        ("row = self.rows[i]; row -= 0.5", False),
        ("self.at = (self.at + 1) % 8", False),
        ("return next(self.stream)", False),
        ("global count; count += 1", False),
        ("SKIPPED.append(i)", False),
        ("open('unreadable.txt', 'a').write(str(i))", False),
        ("return RNG.random()", False),
        ("return random.Random(i).random() + random.random()", True),
        ("own = random.Random(i); return own.random()", True),
        ("self.file = open_lazily(self.path)", True),
        ("self.cache[i] = read(i)", True),
        ("row = self.rows[i].copy(); row -= 0.5", True),
    ],
)
def test_a_dataset_that_adds_up_stays_exact(line, is_sharded):
    dataset = f"class Rows:\n    def __len__(self): return 8\n    def __getitem__(self, i):\n        {line}\n"
    dataset += "SKIPPED, RNG = [], random.Random(0)\n"
    source = script()["train.py"].replace(
        b"loader = DataLoader(load()", f"{dataset}loader = DataLoader(Rows()".encode()
    )
    assert (b"Shards" in rewritten({"train.py": source}, "ddp", shard=True)["train.py"]) == is_sharded


def test_looks_through_a_progress_bar_that_is_a_context():
    loop = "with tqdm(loader) as bar:\n" + indent(cleandoc(LOOP).replace("loader", "bar"), "    ")
    assert "with tqdm(shards) as bar:" in sharded((cleandoc(LOOP), loop))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("collate_fn=pad", "has a `collate_fn`"),
        ("persistent_workers=True", "has persistent workers"),
        ("persistent_workers=workers > 0", "has persistent workers"),
        ("persistent_workers=False", "needs to load and compute only its own slice"),
    ],
)
def test_options_of_the_loader_keep_a_loop_exact(option, words):
    files = {"train.py": script()["train.py"].replace(b"load(), 8", f"load(), 8, {option}".encode())}
    (finding,) = findings(rewritten(files, "ddp"), "ddp", shard=True)
    assert words in finding.message


def test_nothing_is_sharded_or_reported_unless_asked():
    files = rewritten(script(), "ddp")
    assert b"Shards" not in files["train.py"] + files["ddp_support.py"]
    assert not findings(files, "ddp")


def test_by_default_only_the_run_that_converts_a_script_shards_it():
    files = rewritten(rewritten(script(), "ddp") | {"other.py": script()["train.py"]}, "ddp", shard_new=True)
    assert [b"Shards" in files[name] for name in ("train.py", "other.py")] == [False, True]
    assert not findings(files, "ddp", shard_new=True)


def test_by_default_a_batch_that_may_be_folded_stays_exact():
    result = engine.rewrite(script(before_model("x = x.view(-1, 4)")), Options(shard_new=True))
    assert (b"Shards" in result.changes["train.py"], result.remaining) == (False, ())
    assert ["several rows" in finding.message for finding in result.not_sharded] == [True]


def test_code_that_is_added_to_a_sharded_loop_is_found():
    text = sharded().replace("loss.backward()", "loss.backward(); note(out)")
    text = text.replace("out = ", "augment(x)\n        out = ")
    assert [finding.fix for finding in findings({"train.py": text.encode()}, "ddp")] == [None, "safe"]
