"""Which loops are sharded, where they gather, and the look-alikes that keep whole batches."""

from inspect import cleandoc
from textwrap import indent

import pytest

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
loader = DataLoader(load(), 8, num_workers=2)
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


def test_a_per_sample_loss_gathers_nothing_and_needs_no_shared_loader():
    text = sharded()
    assert "out = ddp.run_apart(model, x)\n        loss = ddp.loss(criterion, out, y)" in text
    assert "ddp.gather" not in text and "ddp.DataLoader" not in text


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (before_model("x, y = Variable(x.cuda()), y.to('cuda').long()"), "x, y = x.cuda(), y.to("),
        (before_model("x = Variable(x)"), "x = x.detach()"),
        (before_model("x = x.view(x.size(0), -1)[:, 1:] / 255"), "x = x.view(x.size(0), -1)[:, 1:] / 255"),
        (before_model("if len(x) < 2:", "    continue"), "if len(x) < 2"),
        (("(out, y)", "(out.view(-1, out.size(-1)), y.view(-1))"), "loss(criterion, out.view(-1, out.size"),
        (
            ("criterion(out, y)", "contrastive(out, y)"),
            "run(model, x)\n        loss = contrastive(out, ddp.g",
        ),
        (afterwards("hits = out.argmax(1) == y"), "ddp.gather(out.argmax(1)) == ddp.gather(y)"),
        (afterwards("if step % 9 == 0:", "    show(x, out)"), "show(ddp.gather(x), ddp.gather(out))"),
        (afterwards("print(f'{y}')"), "print(f'{ddp.gather(y)}')"),
        (("loss.backward()", "loss.backward()\nprint(x.sum())"), "print(ddp.gather(x).sum())"),
        (before_model("x = x.cuda()", "x = x + x[torch.randperm(8)]"), "x = ddp.gather(x.cuda())"),
        (before_model("x = x.cuda()", "x -= 1"), "x = ddp.gather(x.cuda())"),
        (before_model("x = x.cuda()", "v = x[:, :2]", "v[0] = 0", "model(v)"), "v = ddp.gather(x)[:, :2]"),
        (before_model("z = x.cuda()", "x = z.view(-1, 4)", "z[0] = 0"), "z = ddp.gather(x.cuda())"),
        (("criterion(out, y)", "f(out, y) + g(out, y) + h(out, y)"), "y = ddp.gather(y)\n        out ="),
        (("criterion(out, y)", "later(lambda: y)"), "y = ddp.gather(y)\n        out ="),
        (("x, y in loader", "i, (x, y) in enumerate(tqdm(loader), 1)"), "enumerate(tqdm(ddp.shards(loader))"),
        (("x, y in loader", "(x, y), _ in zip(loader, others)"), "zip(ddp.shards(loader), others)"),
        (("for x, y in loader", "bar = tqdm(loader)\nfor x, y in bar"), "bar = tqdm(ddp.shards(loader))"),
        (("x, y in loader:", "b in loader:\n    x, y = [t.cuda() for t in b]"), "ddp.loss("),
        (("x, y in loader:", "b in loader:\n    x, y = tuple(t.cuda() for t in b)"), "ddp.loss("),
        (
            ("x, y in loader:", "b in loader:\n    x, y = b['x'], b['y']; f(b['id'])"),
            "f(ddp.gather(b['id']))",
        ),
        (("for x, y in loader:", "it = iter(loader)\nwhile True:\n    x, y = next(it)"), "iter(ddp.shards("),
        (before_model("xs = [t.cuda() for t in y]", "model(xs), f(xs)"), "(model, xs), f(ddp.gather(xs))"),
    ],
)
def test_shards(edit, expected):
    assert expected in sharded(edit)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (before_model("x = 0.5 * x + 0.5 * x[torch.randperm(8)]"), "needed whole before"),
        (before_model("x = x.transpose(0, 1)"), "needed whole before"),
        (before_model("x = Variable(x, requires_grad=True)"), "needed whole before"),
        (before_model("x[0] = 0"), "needed whole before"),
        (before_model("augment(x)"), "needed whole before"),
        (afterwards("later(lambda: x)"), "may not be in step"),
        (("x, y in loader:", "pair in enumerate(loader):\n    _, (x, y) = pair"), "more than the batch"),
        (("in loader", "in prefetch(iter(loader))"), "cannot be followed"),
    ],
)
def test_keeps_whole_batches(edit, reason):
    files = rewritten(script(edit), "ddp", shard=True)
    assert files == rewritten(script(edit), "ddp")
    assert b"ddp.DataLoader(" in files["train.py"]
    assert [reason in finding.message for finding in findings(files, "ddp", shard=True)] == [True]


@pytest.mark.parametrize(
    ("line", "is_sharded"),
    [
        ("self.visits[i] += 1", False),
        ("self.seen.append(i)", False),
        ("row = self.rows[i]; row -= 0.5", False),
        ("self.rows[i].sub_(0.5)", False),
        ("row = self.rows[i]; row[0] = 0", False),
        ("self.counts.loads += 1", False),
        ("Rows.loads += 1", False),
        ("self.order.reverse()", False),
        ("size = self.options.size; size += 1", True),
        ("self.steps = []; self.steps.append(i)", True),
        ("self.at = (self.at + 1) % 8", False),
        ("return next(self.stream)", False),
        ("global count; count += 1", False),
        ("SKIPPED.append(i)", False),
        ("open('unreadable.txt', 'a').write(str(i))", False),
        ("return RNG.random()", False),
        ("random.seed(torch.utils.data.get_worker_info().id)", False),
        ("import albumentations", False),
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
    assert (b"ddp.shards" in rewritten({"train.py": source}, "ddp", shard=True)["train.py"]) == is_sharded


TRANSFORMED = """
class Step:
    def __call__(self, x): {step}
class Rows:
    def __init__(self): self.transform = {transform}
    def __len__(self): return 8
    def {method}(self, i): {loading}
data = Rows()
{rest}
loader = DataLoader(data"""
PLAIN = {"step": "return x", "transform": "Compose([Step()])", "method": "__getitem__", "rest": ""}
PLAIN["loading"] = "return self.transform(self.rows[i])"


@pytest.mark.parametrize(
    ("parts", "is_sharded"),
    [
        ({}, True),
        ({"step": "self.calls += 1"}, False),
        ({"step": "self.calls += 1", "transform": "None", "rest": "fit([Step()])"}, True),
        ({"step": "self.calls += 1", "transform": "None", "rest": "data.transform = Step()"}, False),
        ({"step": "return x.sub_(1)"}, False),
        ({"step": "return x.sub_(1)", "transform": "Step()"}, False),
        ({"step": "x = x * 2; x -= 1"}, True),
        ({"step": "x -= 1", "loading": "return self.transform(read(self.paths[i]))"}, True),
        ({"method": "__getitems__"}, False),
        ({"loading": "self.cache[i] = 1", "rest": "print(len(data.cache))"}, False),
        ({"loading": "self.cache[i] = 1", "rest": "print(len(other.cache))"}, True),
    ],
)
def test_what_transforms_and_caches_do_while_loading(parts, is_sharded):
    dataset = TRANSFORMED.format(**PLAIN | parts).encode()
    source = script()["train.py"].replace(b"loader = DataLoader(load()", dataset)
    assert (b"ddp.shards" in rewritten({"train.py": source}, "ddp", shard=True)["train.py"]) == is_sharded


def test_looks_through_a_progress_bar_that_is_a_context():
    loop = "with tqdm(loader) as bar:\n" + indent(cleandoc(LOOP).replace("loader", "bar"), "    ")
    assert "with tqdm(ddp.shards(loader)) as bar:" in sharded((cleandoc(LOOP), loop))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("collate_fn=pad", "has a `collate_fn`"),
        ("persistent_workers=True", "needs to load only its chunk"),
    ],
)
def test_options_of_the_loader_decide(option, words):
    files = {"train.py": script()["train.py"].replace(b"load(), 8", f"load(), 8, {option}".encode())}
    (finding,) = findings(rewritten(files, "ddp"), "ddp", shard=True)
    assert words in finding.message


def test_nothing_is_sharded_or_reported_unless_asked():
    files = rewritten(script(), "ddp")
    assert b"shards(" not in files["train.py"] + files["ddp_support.py"].replace(b"_takes_shards", b"")
    assert not findings(files, "ddp")


def test_by_default_only_the_run_that_converts_a_script_shards_it():
    files = rewritten(rewritten(script(), "ddp") | {"other.py": script()["train.py"]}, "ddp", shard_new=True)
    assert [b"shards" in files[name] for name in ("train.py", "other.py")] == [False, True]
    assert not findings(files, "ddp", shard_new=True)


def test_code_that_is_added_to_a_sharded_loop_is_mended():
    files = rewritten(script(), "ddp", shard=True)
    files["train.py"] = files["train.py"].replace(b"loss.backward()", b"loss.backward(); note(out, model(x))")
    assert [finding.rule for finding in findings(files, "ddp")] == ["partial-batch"] * 2
    assert b"note(ddp.gather(out), ddp.run(model, x))" in rewritten(files, "ddp")["train.py"]


def test_a_loader_that_a_thread_reads_stays_torchs():
    files = script(("in loader", "in BackgroundGenerator(loader)"))
    assert b"ddp.DataLoader" not in rewritten(files, "ddp", shard=True)["train.py"]


@pytest.mark.parametrize(
    ("edits", "is_reduced"),
    [
        ([before_model("x = F.interpolate(x, 8)")], True),
        ([("criterion(out, y)", "criterion(out.view(-1, 4), y.view(-1))")], True),
        ([], False),  # one row of scores for each sample is cheap to gather
        ([before_model("x = F.interpolate(x, 8)"), afterwards("print(out.sum())")], False),
    ],
)
def test_a_loop_with_whole_batches_reduces_a_loss_on_large_outputs(edits, is_reduced):
    files = rewritten(script(*edits), "ddp")
    text = files["train.py"].decode()
    assert ("ddp.run_apart(model, x)" in text, "ddp.loss(criterion, out" in text) == (is_reduced, is_reduced)
    assert "ddp.shards" not in text
    files["train.py"] = text.replace("loss.backward()", "loss.backward(); show(out)").encode()
    assert len(findings(files, "partial-batch")) == is_reduced
