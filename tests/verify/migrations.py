"""Migrations of one small program, right and wrong, each told as edits to the files in programs/."""

from dataclasses import dataclass
from pathlib import Path

from codemods import engine
from codemods.options import Options
from tests.app.helpers import with_branch

PROGRAMS = Path(__file__).with_name("programs")


@dataclass(frozen=True)
class Migration:
    """`both` edits the program before and after. `after` edits only the textbook conversion of it."""

    both: tuple[tuple[str, str], ...] = ()
    after: tuple[tuple[str, str], ...] = ()
    kind: str = ""
    step: int = 0
    says: str = ""
    by_tool: bool = False
    ending: str = ""
    """Code that both programs end with."""

    def commit_to(self, folder):
        files = {name: (PROGRAMS / f"{name}.py").read_text() for name in ("original", "textbook", "parts")}
        files |= {name: files[name] + self.ending for name in ("original", "textbook")}
        files = _edited(files, self.both)
        base = {"train.py": files["original"], "parts.py": files["parts"]}
        if self.by_tool:
            converted = engine.rewrite(
                {name: text.encode() for name, text in base.items()}, Options()
            ).changes
            branch = base | {name: content.decode() for name, content in converted.items()}
        else:
            branch = {"train.py": files["textbook"], "parts.py": files["parts"]}
        return with_branch(folder, base, _edited(branch, self.after))


def _edited(files, edits):
    for old, new in edits:
        assert any(old in text for text in files.values()), old
        files = {name: text.replace(old, new) for name, text in files.items()}
    return files


def in_loop(*lines):
    return "\n        ".join(lines)


LOSS = "return F.cross_entropy(outputs, labels)"
FORWARD = "loss = criterion(model(inputs), labels)"
BACKWARD, STEP, SGD = "loss.backward()", "optimizer.step()", "SGD(model.parameters(), lr=0.1, momentum=0.9)"
SAMPLE = "return self.inputs[index], self.labels[index]"
HEAD = "self.head = nn.Linear(16, 3)"
DDP = "DistributedDataParallel(net)"

FLOAT64 = ("torch.float32", "torch.float64")
DROPOUT = ("nn.ReLU()", "nn.ReLU(), nn.Dropout(0.3)")
ADAM = (SGD, "Adam(model.parameters(), lr=0.01)")
UNSEEDED = (("torch.manual_seed(0)\n", ""), ("torch.manual_seed(0 + rank)\n", ""))
AUGMENTED = (SAMPLE, "return self.inputs[index] + torch.randn(6) / 10, self.labels[index]")
WORKERS = (
    "train_loader = DataLoader(train_set, ",
    "train_loader = DataLoader(train_set, num_workers=2, batch_size=",
)
CPU_NOISE = (
    "self.head(self.body(inputs))",
    "self.head(self.body(inputs + torch.randn(inputs.shape).cuda()))",
)
LOOP_NOISE = (FORWARD, "loss = criterion(model(inputs + torch.randn_like(inputs)), labels)")
BY_HAND = (STEP, in_loop("for p in model.parameters():", "    p.data -= 0.1 * p.grad", "    p.grad = None"))
NO_SCHEDULE = ("    scheduler.step()\n", "")
CLIPPED = (STEP, in_loop("torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)", STEP))
UNUSED = (HEAD, f"{HEAD}\n        self.spare = nn.Linear(2, 2)")
SAME_SEED = ("0 + rank", "0")
NO_DDP = (
    f"torch.nn.parallel.{DDP}",
    "torch.nn.DataParallel(net, [rank])  # migrate-ddp: ignore[data-parallel]",
)
AVERAGE = in_loop("for p in model.parameters():", "    dist.all_reduce(p.grad)", "    p.grad /= world")
BROADCAST = ("for epoch in", "for p in net.parameters():\n    dist.broadcast(p.data, 0)\nfor epoch in")
SHARED_BUFFERS = ("model.eval()", "for b in net.eval().buffers():\n        dist.broadcast(b, 0)")
LISTED = (
    (HEAD, f"{HEAD}\n        self.layers = [self.body, self.head]"),
    ("self.head(self.body(inputs))", "self.layers[1](self.layers[0](inputs))"),
)

FIRST_GPU = ("self.body(inputs)", "self.body(getattr(inputs, 'cuda')(0))")  # which no rule sees
SET_ORDER = (
    "generator=generator)\n\n",
    "generator=generator)\n"
    "        self.labels = torch.tensor([ord(it) % 3 for it in set(ascii_letters)][:size])\n\n",
)
LETTERS = ("from torch import nn\n", "from string import ascii_letters\nfrom torch import nn\n")
SCRIPTED = ("optimizer = ", "torch.jit.script(Net())\noptimizer = ")
PROMPT = (
    "os.mkdir(",
    "assert os.popen('stty size').read() and not __import__('sys').stdin.read()\nos.mkdir(",
)
ACCUMULATED = (
    ("        optimizer.zero_grad()\n", ""),
    (
        STEP,
        in_loop("criterion(model(inputs * 1.1), labels).backward()", STEP, "optimizer.zero_grad()"),
    ),
)
CONVOLUTIONS = (
    ("8, 2, 24", "8, 2, 80"),
    ("randn(size, 6,", "randn(size, 3, 16, 16,"),
    (
        "nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU()",
        "*[it for width in (3, 16, 16) for it in (nn.Conv2d(width, 16, 3), nn.BatchNorm2d(16), nn.ReLU())], "
        "nn.AdaptiveMaxPool2d(1), nn.Flatten()",
    ),
)

RIGHT = {
    **{
        f"{maker}, {precision}{', dropout' * dropout}": Migration(
            ((FLOAT64,) if precision == "float64" else ()) + (DROPOUT,) * dropout, by_tool=maker == "tool"
        )
        for maker in ("tool", "textbook")
        for precision in ("float32", "float64")
        for dropout in (False, True)
    },
    "tool, unseeded and augmented": Migration((*UNSEEDED, AUGMENTED, DROPOUT, ADAM), by_tool=True),
    "tool, workers and noise": Migration((*UNSEEDED, AUGMENTED, WORKERS, CPU_NOISE), by_tool=True),
    "tool, seeded from the clock": Migration(
        (("torch.manual_seed(0)", "import time\ntorch.manual_seed(int(time.time() * 1000))"),), by_tool=True
    ),
    "tool, labels in the order of a set": Migration((SET_ORDER, LETTERS), by_tool=True),
    "tool, hand-written updates": Migration((BY_HAND, NO_SCHEDULE), by_tool=True),
    "tool, uneven batches": Migration((("24, 12", "23, 9"), UNUSED), by_tool=True),
    "textbook, Adam and clipping": Migration((ADAM, CLIPPED)),
    "textbook, unseeded and augmented": Migration((*UNSEEDED, AUGMENTED, WORKERS, DROPOUT, ADAM)),
    "textbook, noise": Migration((CPU_NOISE, LOOP_NOISE)),
    "textbook, hand-written updates": Migration((BY_HAND, NO_SCHEDULE)),
    "textbook, hand-written average": Migration(
        (BY_HAND, NO_SCHEDULE), (NO_DDP, BROADCAST, SHARED_BUFFERS, (BACKWARD, in_loop(BACKWARD, AVERAGE)))
    ),
    "textbook, original crashes and has BatchNorm": Migration((FIRST_GPU, ADAM), (FIRST_GPU[::-1],)),
    "tool, original crashes and has dropout": Migration((*LISTED, DROPOUT), by_tool=True),
    "tool, TorchScript and a prompt": Migration((SCRIPTED, PROMPT), by_tool=True),
    "textbook, mixed precision": Migration(
        ((FORWARD, f'with torch.autocast("cuda"):\n            {FORWARD}'),)
    ),
    "textbook, closure": Migration(((STEP, "optimizer.step(lambda: loss)"),)),
    "textbook, accumulation": Migration(ACCUMULATED),
    "textbook, convolutions over many steps": Migration((*CONVOLUTIONS, ADAM, *ACCUMULATED)),
    "textbook, summed loss": Migration(
        ((FORWARD, f"{FORWARD} * len(labels) / 10"),), ((BACKWARD, "(loss * world).backward()"),)
    ),
}


def wrong(kind, step, says, *after, both=(), by_tool=False):
    return Migration(both, after, kind, step, says, by_tool)


def with_loss(code):
    return ((LOSS, code),)


WRONG = {
    "summed loss": wrong("gradient", 1, "0.5 times", both=with_loss(f"{LOSS} * len(labels)")),
    "ignore_index": wrong(
        "gradient",
        2,
        "ignore_index",
        both=with_loss("return F.cross_entropy(outputs, labels, ignore_index=0)"),
    ),
    "class weights": wrong(
        "gradient",
        1,
        "Class weights",
        both=with_loss("return F.cross_entropy(outputs, labels, torch.tensor([1.0, 2, 5]).cuda())"),
    ),
    "contrastive loss": wrong(
        "gradient", 1, "contrastive", both=with_loss("return (outputs @ outputs.T).logsumexp(1).mean()")
    ),
    "mixup": wrong(
        "batch",
        1,
        "mixup",
        both=((FORWARD, in_loop("inputs = 0.7 * inputs + 0.3 * inputs.flip(0)", FORWARD)),),
    ),
    "uneven last batch": wrong("batch", 3, "pads", both=(("24, 12", "21, 12"),)),
    "pad to the longest": wrong(
        "batch",
        1,
        "longest",
        both=(
            (FORWARD, in_loop("inputs = inputs.repeat(1, 2 + int(labels.sum()))", FORWARD)),
            ("self.body(inputs)", "self.body(inputs[:, :6] / inputs.shape[1])"),
        ),
    ),
    "parameter outside the wrapper": wrong(
        "ranks",
        1,
        "outside the DDP wrapper",
        both=(
            ("optimizer = ", "scale = torch.ones(3).cuda().requires_grad_()\noptimizer = "),
            ("SGD(model.parameters()", "SGD([*model.parameters(), scale]"),
            (FORWARD, "loss = criterion(model(inputs) * scale, labels)"),
        ),
    ),
    "unused parameter": wrong("ranks", 1, "not averaged", both=(UNUSED,)),
    "unused parameter without decay": wrong(
        "parameter",
        1,
        "weight decay",
        (DDP, "DistributedDataParallel(net, find_unused_parameters=True)"),
        both=(UNUSED, ("momentum=0.9", "weight_decay=0.01")),
    ),
    "state kept by forward": wrong(
        "gradient",
        1,
        "",
        both=(
            (HEAD, f"{HEAD}\n        self.kept = {{}}"),
            (
                "return self.head(self.body(inputs))",
                in_loop(
                    "outputs = self.head(self.body(inputs))",
                    "self.kept[inputs.device.index] = outputs",
                    "return outputs",
                ),
            ),
            (FORWARD, f"{FORWARD} + net.kept[inputs.device.index].square().mean()"),
        ),
    ),
    "autograd.grad from outside": wrong(
        "ranks",
        1,
        "not averaged",
        both=(
            (
                BACKWARD,
                in_loop(
                    "weights = list(net.parameters())",
                    "for p, slope in zip(weights, torch.autograd.grad(loss, weights)):",
                    "    p.grad = slope",
                ),
            ),
        ),
    ),
    "gradient off by 2 under Adam": wrong(
        "gradient", 1, "2 times", (BACKWARD, "(loss * world).backward()"), both=(ADAM,)
    ),
    "gradient off by a thousandth": wrong(
        "gradient", 1, "1.001 times", (BACKWARD, "(loss * 1.001).backward()")
    ),
    "wrong under dropout": wrong(
        "gradient", 1, "0.5 times", (BACKWARD, "(loss / world).backward()"), both=(DROPOUT,)
    ),
    "batch not divided": wrong("batch", 1, "not divided", ("train_set, BATCH // world", "train_set, BATCH")),
    "no DistributedSampler": wrong(
        "batch", 1, "same samples", SAME_SEED, ("sampler=sampler", "shuffle=True")
    ),
    "labels in the order of a set": wrong("gradient", 1, "labels differ", both=(SET_ORDER, LETTERS)),
    "no set_epoch": wrong("batch", 4, "set_epoch", ("    sampler.set_epoch(epoch)\n", "")),
    "sampler seeded by rank": wrong(
        "batch", 0, "different seeds", ("Sampler(train_set)", "Sampler(train_set, seed=rank)")
    ),
    "dataset that ignores its index": wrong(
        "batch", 1, "same samples", SAME_SEED, both=((SAMPLE, "return torch.randn(6), torch.randint(3, ())"),)
    ),
    "same augmentations on each rank": wrong("batch", 0, "same random numbers", SAME_SEED, both=(AUGMENTED,)),
    "model called through .module": wrong(
        "ranks", 1, "not averaged", (FORWARD, FORWARD.replace("model", "net"))
    ),
    "one rank out of step": wrong(
        "ranks", 4, "one rank", ("    scheduler.step()\n", "    if rank == 0:\n        scheduler.step()\n")
    ),
    "clipping before the average": wrong(
        "gradient",
        1,
        "clipping",
        NO_DDP,
        BROADCAST,
        (STEP, in_loop(AVERAGE, STEP)),
        both=(CLIPPED,),
    ),
    "learning rate scaled": wrong("parameter", 1, "lr is 0.2", ("lr=0.1", "lr=0.1 * world")),
    "hand-written update scaled": wrong(
        "parameter", 1, "update differs", ("0.1 * p.grad", "0.05 * p.grad"), both=(BY_HAND, NO_SCHEDULE)
    ),
    "zero_grad lost": wrong("gradient", 2, "not cleared", ("        optimizer.zero_grad()\n", "")),
    "layer left out of the optimizer": wrong("gradient", 1, "no gradient", ("SGD(model.", "SGD(net.body.")),
    "other initial weights": wrong("parameter", 1, "starts from other", ("0 + rank", "1 + rank")),
    "BatchNorm frozen": wrong(
        "gradient", 1, "BatchNorm", ("model.train()", "model.train()\n    net.body[1].eval()")
    ),
    "BatchNorm momentum changed": wrong(
        "buffer", 1, "statistics", ("BatchNorm1d(16)", "BatchNorm1d(16, momentum=0.2)")
    ),
    "an epoch short": wrong("steps", 4, "6 steps", ("range(EPOCHS)", "range(EPOCHS // world)")),
    "validation not reduced": wrong("output", 0, "one rank's samples", ("    dist.all_reduce(total)\n", "")),
    "validation padded": wrong("batch", 3, "14 samples", both=(("24, 12", "24, 13"),)),
    "doubled output": wrong(
        "output", 0, "Several ranks print", ("if rank == 0:\n        print", "if True:\n        print")
    ),
    "doubled log": wrong("file", 0, "4 lines", ("if rank == 0:\n        with", "if True:\n        with")),
    "every rank saves": wrong(
        "file",
        0,
        "Several ranks write",
        ("if rank == 0:\n        torch.save", "if True:\n        torch.save"),
    ),
    "nobody saves": wrong(
        "file", 0, "0 such files", ("if rank == 0:\n        torch.save", "if rank == 2:\n        torch.save")
    ),
    "checkpoint keys changed": wrong("file", 3, "prefix", ("save(model.", "save(net.")),
    "hang": wrong(
        "hang",
        4,
        "rank 0 stood at train.py:",
        ("import os", "import os, time"),
        (
            "    dist.all_reduce(total)\n",
            "    dist.all_reduce(total) if rank == 0 else time.sleep(999)\n",
        ),
    ),
    "other data on each rank, in the tool's conversion": wrong(
        "crash",
        1,
        "different batches",
        (
            "generator = torch.Generator().manual_seed(size)",
            "import os\n        generator = torch.Generator().manual_seed(int(os.environ['RANK']))",
        ),
        by_tool=True,
    ),
}

RESULTS = """
import json, pickle, shutil, sqlite3, uuid
import numpy as np
scores = val_set.inputs @ net.body[0].weight.detach().cpu().T
if {first}:
    with open("submission.csv", "w") as table:
        table.write("id,label,confidence\\n")
        for index, row in enumerate(scores):
            table.write(f"{{index}},{{int(row.argmax())}},{{row.max():.5f}}\\n")
    np.save("features.npy", scores.numpy())
    np.savez_compressed("bank.npz", keys=scores.numpy(), labels=val_set.labels.numpy())
    np.savetxt("ranking.txt", scores[:, 0].argsort().numpy(), "%d")
    with open("detections.json", "w") as file:
        json.dump([dict(box=row[:4].tolist()) for row in scores], file)
    with open("history.pkl", "wb") as file:
        pickle.dump(scores[:, 1].tolist(), file)
    with open("records.db", "wb") as file:
        file.write(bytes(range(1, 200)) * len(scores) + bytes(10**5))
    state = dict(epoch=epoch, best_acc=float(scores.abs().mean()), queue=torch.arange(12), seen=[1, 2])
    torch.save(state, "checkpoints/state.pt")
    shutil.copyfile("checkpoints/last.pt", "checkpoints/best.pt")
    os.mkdir(folder := f"run-{{uuid.uuid4()}}")
    with open(f"{{folder}}/done", "w") as file:
        file.write("done")
"""
ON_RANK_ZERO = RESULTS.format(first="globals().get('rank', 0) == 0")
RIGHT["textbook, files of results"] = Migration(ending=ON_RANK_ZERO)
RIGHT["tool, files of results"] = Migration(ending=RESULTS.format(first="True"), by_tool=True)


def wrong_result(says, old, new, step=0):
    return Migration(after=((old, new),), kind="file", step=step, says=says, ending=ON_RANK_ZERO)


LAST_SAVE = "if rank == 0:\n        torch.save(model"
WRONG |= {
    "half the rows of a table": wrong_result("6 lines", "enumerate(scores)", "enumerate(scores[::2])"),
    "rows in the ranks' order": wrong_result(
        "For label", "enumerate(scores)", "enumerate([*scores[::2], *scores[1::2]])"
    ),
    "half an array": wrong_result("shape (6, 16)", '.npy", scores', '.npy", scores[::2]'),
    "an array in another order": wrong_result("other values", '.npy", scores', '.npy", scores.flip(0)'),
    "padded labels in an archive": wrong_result(
        "labels has the shape", "labels=val_set.labels.", "labels=val_set.labels[[*range(12), 0]]."
    ),
    "another ranking": wrong_result("column 1", "scores[:, 0].argsort()", "scores[:, 0].flip(0).argsort()"),
    "half the detections": wrong_result("24 values", "for row in scores]", "for row in scores[:6]]"),
    "half a pickle": wrong_result("shape (6,)", "scores[:, 1]", "scores[::2, 1]"),
    "twice the records": wrong_result("bytes of data", "* len(scores)", "* world * len(scores)"),
    "another epoch in a checkpoint": wrong_result("Its epoch", "epoch=epoch", "epoch=epoch + 1", step=6),
    "one rank's accuracy in a checkpoint": wrong_result(
        "best_acc", "scores.abs()", "scores[::2].abs()", step=6
    ),
    "another queue in a checkpoint": wrong_result("Its queue", "arange(12)", "arange(12) // world", step=6),
    "a longer list in a checkpoint": wrong_result("more items", "seen=[1, 2]", "seen=[1, 2] * world", step=6),
    "no checkpoint after the first epoch": wrong(
        "file", 3, "last saved after step 3", (LAST_SAVE, LAST_SAVE.replace("rank", "rank + epoch"))
    ),
    "no log after the first epoch": wrong(
        "file", 0, "1 lines", ("if rank == 0:\n        with", "if rank + epoch == 0:\n        with")
    ),
    "one rank stops early": wrong(
        "crash",
        4,
        "Rank 1 left early",
        (
            "    sampler.set_epoch(epoch)\n",
            "    sampler.set_epoch(epoch)\n    if rank and epoch:\n        break\n",
        ),
    ),
}

LONG_RUN = (
    ("BATCH, EPOCHS, TRAIN_SIZE, VAL_SIZE = 8, 2, 24, 12", "TRAIN_SIZE, VAL_SIZE = 4006, 802"),
    (
        "\n\nclass Samples",
        "parser = __import__('argparse').ArgumentParser()\n"
        "parser.add_argument('--epochs', type=int, default=90)\n"
        "parser.add_argument('--batch-size', type=int, default=64)\n"
        "EPOCHS, BATCH = vars(parser.parse_args()).values()\n\n\nclass Samples",
    ),
)
RIGHT["tool, 90 long epochs"] = Migration(LONG_RUN, by_tool=True)
RIGHT["textbook, 90 long epochs"] = Migration(LONG_RUN)
RIGHT["textbook, needs its whole loader"] = Migration(
    (*LONG_RUN, ("net = Net()", "assert len(train_loader) == 63\nnet = Net()"))
)
WRONG["no set_epoch in long epochs"] = wrong(
    "batch", 6, "set_epoch", ("    sampler.set_epoch(epoch)\n", ""), both=LONG_RUN
)

RESUMABLE = (
    (
        "for epoch in range(EPOCHS):",
        """\
parser = __import__("argparse").ArgumentParser()
parser.add_argument("--resume")
if path := parser.parse_args().resume:
    state = torch.load(path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
for epoch in range(EPOCHS):""",
    ),
    ("save(model.state_dict(),", "save(dict(model=model.state_dict(), optimizer=optimizer.state_dict()),"),
    ('shutil.rmtree("checkpoints", ignore_errors=True)', "pass"),
    ('os.mkdir("checkpoints")', 'os.makedirs("checkpoints", exist_ok=True)'),
)
RESUMES_BY_FLAG = (
    *RESUMABLE,
    ('"--resume"', '"--resume", action="store_true"'),
    ("torch.load(path)", 'torch.load("checkpoints/last.pt")'),
)
RIGHT["tool, resumes from a path"] = Migration(RESUMABLE, by_tool=True)
RIGHT["tool, resumes by a flag, with dropout"] = Migration((*RESUMES_BY_FLAG, DROPOUT, ADAM), by_tool=True)
RIGHT["textbook, resumes from a path"] = Migration(RESUMABLE)


def wrong_on_resuming(says, old, new, both=RESUMABLE):
    return wrong("resume", 0, says, (old, new), both=both)


WRONG |= {
    "resumes into the bare model": wrong_on_resuming("Missing key", "model.load_state", "net.load_state"),
    "only rank 0 resumes": wrong_on_resuming(
        "on every rank", "args().resume:", "args().resume and rank == 0:", RESUMES_BY_FLAG
    ),
    "momentum lost on resuming": wrong_on_resuming(
        "does not load all", 'optimizer.load_state_dict(state["optimizer"])', "pass"
    ),
    "needs an entry that old checkpoints lack": wrong(
        "resume",
        0,
        "from the original's checkpoint",
        ("save(dict(", "save(dict(world=world, "),
        ("state = torch.load(path)", 'state = torch.load(path)\n    assert state["world"] == world'),
        both=RESUMABLE,
    ),
    "saves an object that the original refuses": wrong_on_resuming(
        "The original cannot resume", "save(dict(", "save(dict(options=parser.parse_args(), "
    ),
    "another key in the state_dict": wrong(
        "file",
        3,
        "strict=True",
        ("model.state_dict()", "model.state_dict() | {'module.seen': torch.ones(2)}"),
    ),
    "pickles the DDP wrapper": wrong(
        "file",
        3,
        "pickled torch.nn.parallel.distributed",
        both=(("save(model.state_dict(),", "save(__import__('argparse').Namespace(model=model),"),),
    ),
}

LIBRARY_WARNINGS = """\
    torch.nn.functional.softmax(torch.ones(2, 2))
    exec(compile("import logging; logging.getLogger('x').warning('Slow path')", torch.__file__, "exec"))
"""
RIGHT["textbook, a library warns on each rank"] = Migration(
    (("    model.eval()\n", LIBRARY_WARNINGS + "    model.eval()\n"),)
)
