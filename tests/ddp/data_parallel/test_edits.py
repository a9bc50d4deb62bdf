"""What the conversion makes of single lines, and the look-alikes that it leaves."""

from inspect import cleandoc
from textwrap import dedent

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import as_files, findings, rewritten

IMPORTS = """\
import argparse, datetime, io, json, logging, os, random, shutil, subprocess, sys, time, uuid
from pathlib import Path
import ffmpeg, hickle
import cv2, h5py, imageio, joblib, mlflow, numpy as np, pandas as pd, torchmetrics, torchvision, visdom, wandb
import matplotlib.pyplot as plt
import torch
from PIL import Image
from torch import nn
"""
WRAP = "model = nn.DataParallel(net)"


def converted(code):
    """The script after its imports and set-up."""
    text = rewritten({"train.py": (IMPORTS + code + "\n").encode()}, "ddp")["train.py"].decode()
    return text.partition("ddp.setup()\n")[2].strip()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("plt.savefig(path)", "ddp.once(plt.savefig, path)"),
        ("video = ffmpeg.run_async(stream)", "video = ddp.main_only(ffmpeg.run_async, stream)"),
        (
            "class Few(torchvision.datasets.MNIST):\n    def __init__(self, download): ...\n"
            "Few(download=True)",
            "class Few(torchvision.datasets.MNIST):\n    def __init__(self, download): ...\n"
            "ddp.main_first(Few, download=True)",
        ),
        ("frame.to_csv(path, index=False)", "ddp.once(frame.to_csv, path, index=False)"),
        ("Image.fromarray(x).save(path)", "ddp.once(Image.fromarray(x).save, path)"),
        ("cv2.imwrite(path, x)", "ddp.once(cv2.imwrite, path, x)"),
        ("hickle.dump(x, path)", "ddp.once(hickle.dump, x, path)"),
        ("joblib.dump(x, path)", "ddp.once(joblib.dump, x, path)"),
        ("net.save_pretrained(path)", "ddp.once(net.save_pretrained, path)"),
        ("torch.jit.save(net, path)", "ddp.once(torch.jit.save, net, path)"),
        ("(out / 'a').touch()", "ddp.once((out / 'a').touch)"),
        ("subprocess.run(command, check=True)", "ddp.once(subprocess.run, command, check=True)"),
        ("subprocess.Popen(command)", "if ddp.rank() == 0:\n    subprocess.Popen(command)"),
        ("subprocess.getoutput(command)", "ddp.once(subprocess.getoutput, command)"),
        ("os.popen(command).read()", "ddp.once(lambda: os.popen(command).read())"),
        ("torch.cuda.set_rng_state(s, args.gpu)", "torch.cuda.set_rng_state(s, ddp.own_device(args.gpu))"),
        ("f = open(path, mode=mode)", "f = ddp.open_once(path, mode=mode)"),
        ("f = h5py.File(path, 'a')", "f = ddp.open_with(h5py.File, path, 'a')"),
        ("json.dump(step(), open(p, 'w'))", "json.dump(step(), ddp.open_once(p, 'w'))\nddp.barrier()"),
        (
            "def note(x):\n    f = open(p, 'w')\n    json.dump(x, f)\nnote(1)",
            "def note(x):\n    f = ddp.open_once(p, 'w')\n    json.dump(x, f)\n    f.close()\nnote(1)",
        ),
        ("logging.basicConfig(filename=path)", "logging.basicConfig(filename=ddp.scratch_path(path))"),
        ("run = wandb.init(project='a')", "run = ddp.start_run(wandb.init, project='a')"),
        ("vis = visdom.Visdom()", "vis = ddp.main_only(visdom.Visdom)"),
        ("mlflow.log_metric('a', 1)", "ddp.once(mlflow.log_metric, 'a', 1)"),
        ("m = torchmetrics.SumMetric()", "m = torchmetrics.SumMetric(sync_on_compute=False)"),
        (
            "d = torchvision.datasets.MNIST(root, download=True)",
            "d = ddp.main_first(torchvision.datasets.MNIST, root, download=True)",
        ),
        ("use('run%d' % time.time())", "use('run%d' % ddp.same(time.time()))"),
        ("use(f'run-{uuid.uuid4().hex}')", "use(ddp.same(f'run-{uuid.uuid4().hex}'))"),
        ("torch.manual_seed(int(time.time()))", "torch.manual_seed(ddp.same_seed(int(time.time())))"),
        ("rng = np.random.default_rng()", "rng = np.random.default_rng(ddp.fresh_seed())"),
        (
            "t = time.time()\nif time.time() - t > 60:\n    checkpoint()",
            "t = time.time()\nif ddp.same(time.time() - t > 60):\n    checkpoint()",
        ),
        ("x.to('cuda:%d' % gpu)", "x.to(ddp.own_device('cuda:%d' % gpu))"),
        (
            "list(map(os.remove, old))",
            "list(map(lambda *args, **kwargs: ddp.once(os.remove, *args, **kwargs), old))",
        ),
        ("board.add_graph(model, x)", "ddp.once(board.add_graph, model, x)"),
        ("if val_loss < best:\n    save_model()", "if ddp.same(val_loss < best):\n    save_model()"),
        ("is_best = acc > best_acc", "is_best = ddp.same(acc > best_acc)"),
        ("scheduler.step(val_loss)", "scheduler.step(ddp.same(val_loss))"),
        ("torch.utils.data.DataLoader(d, num_workers=n)", "ddp.DataLoader(d, num_workers=n)"),
        ("torch.utils.data.DataLoader(d, 8, **options)", "ddp.DataLoader(d, 8, **options)"),
        ("class A(torch.utils.data.DataLoader): ...\nA(d)", "class A(ddp.DataLoader): ...\nA(d)"),
        (
            "from torchvision.utils import save_image\nsave_image(x, path)",
            "from torchvision.utils import save_image\nddp.once(save_image, x, path)",
        ),
        (
            "def read(path):\n    return torch.load(path)\nstates = list(map(read, paths))",
            "def read(path):\n    return ddp.load(path)\nstates = list(map(read, paths))",
        ),
        ("x.cuda(args.gpu)", "x.cuda(ddp.own_device(args.gpu))"),
        ("d = torch.device('cuda', 1)", "d = torch.device('cuda', ddp.own_device(1))"),
        ("device = cfg.device\nx.to(device)", "device = ddp.own_device(cfg.device)\nx.to(device)"),
        (
            "torch.load(p, map_location={'cuda:0': 'cuda:1'})",
            "ddp.load(p, map_location={'cuda:0': ddp.own_device('cuda:1')})",
        ),
        (
            "os.environ.update(CUDA_VISIBLE_DEVICES=ids)",
            "os.environ.update(CUDA_VISIBLE_DEVICES=ddp.visible_devices(ids))",
        ),
        (
            "os.environ.setdefault('CUDA_VISIBLE_DEVICES', '0')",
            "os.environ.setdefault('CUDA_VISIBLE_DEVICES', ddp.visible_devices('0'))",
        ),
        (
            "n = torch.cuda.device_count()\ndevice = 'cuda' if n else 'cpu'",
            "n = ddp.device_count()\ndevice = 'cuda' if ddp.real_gpus(n) else 'cpu'",
        ),
    ],
)
def test_edits(before, after):
    assert converted(f"{WRAP}\n{before}") == f"model = ddp.parallelize(net)\n{after}"


@pytest.mark.parametrize(
    "code",
    [
        "text = open(path).read() + open(path, 'rb').read().decode() + Path(p).open().read()",
        "x = Image.open(path), h5py.File(path, 'r'), open(os.devnull, 'w')",
        "items.remove(3); name.replace('a', 'b'); frame.rename(columns=names); items.copy()",
        "print(frame.to_csv(), json.dumps(x)); sys.stdout.write('a'); ctx.save_for_backward(x)",
        "buffer = io.BytesIO()\ntorch.save(x, buffer)",
        "t = time.time()\nprint(time.time() - t, datetime.datetime.now(), time.strftime('%H'))",
        "t = time.time()\nif time.time() - t > 60:\n    print('slow')",
        "x.to('cuda').to(y.device).to(torch.half).cuda(non_blocking=True).cuda(y.get_device())",
        "device = 'cuda' if torch.cuda.device_count() > 0 else 'cpu'",
        "torch.load(path, map_location='cpu')",
        "query = subprocess.Popen(command, stdout=subprocess.PIPE); os.open(path, os.O_RDONLY)",
        "torch.cuda.set_rng_state(torch.cuda.get_rng_state())",
        "random.seed(3); np.random.default_rng(4)",
        "d = torchvision.datasets.MNIST(root, download=False)",
        "if args.val_split > 0.0 and args.min_acc < cfg['max_acc']:\n    save_model()",
        "scheduler.step(epoch)\nif score > best_score:\n    best_box = box\nmask = scores > limit",
        "torch.utils.data.DataLoader(d, 8), torch.utils.data.DataLoader(d, num_workers=0)",
        "isinstance(x, torch.utils.data.DataLoader), geometric.DataLoader(d, num_workers=2)",
        "type(torch.utils.data.DataLoader(d, num_workers=2)) is torch.utils.data.DataLoader",
        "try:\n    from fast import DataLoader\nexcept ImportError:\n"
        "    from torch.utils.data import DataLoader\nDataLoader(d, num_workers=2)",
        "def unused():\n    os.mkdir('a')",
        "os.mkdir(own_folder)  # migrate-ddp: ignore[data-parallel]",
        "class Store:\n    def save(self, path):\n        pass\nStore().save(path)",
        "inner = model.module if isinstance(model, nn.DataParallel) else model",
    ],
)
def test_look_alikes_stay(code):
    assert converted(f"{WRAP}\n{code}") == f"model = ddp.parallelize(net)\n{code}"


@pytest.mark.parametrize(
    ("before", "after", "asked"),
    [
        ("torch.cuda.device_count() > 1", "ddp.device_count() > 1", ""),
        ("len(cfg.gpus) >= 2", "ddp.device_count(len(cfg.gpus)) >= 2", "len(cfg.gpus) >= 2"),
        ("cfg['data_parallel']", "cfg['data_parallel'] or ddp.is_distributed()", "cfg['data_parallel']"),
        ("not cfg.single_gpu", "not cfg.single_gpu or ddp.is_distributed()", "not cfg.single_gpu"),
        ("device.type == 'cuda'", "device.type == 'cuda'", ""),
        ("ok and cfg.multi_gpu", "ok and (cfg.multi_gpu or ddp.is_distributed())", "cfg.multi_gpu"),
        ("big or cfg.multi_gpu", "big or cfg.multi_gpu or ddp.is_distributed()", "big or cfg.multi_gpu"),
        (
            "cfg.multi_gpu and torch.cuda.device_count() > 1",
            "(cfg.multi_gpu or ddp.is_distributed()) and ddp.device_count() > 1",
            "cfg.multi_gpu",
        ),
        (
            "cfg.multi_gpu or torch.cuda.device_count() > 1",
            "cfg.multi_gpu or ddp.is_distributed() or ddp.device_count() > 1",
            "",
        ),
        ("',' in cfg.gpu", "',' in cfg.gpu or ddp.is_distributed()", "',' in cfg.gpu"),
        ("arch == 'vgg'", "arch == 'vgg'", ""),
        ("not isinstance(net, nn.DataParallel)", "not isinstance(net, nn.DataParallel)", ""),
    ],
)
def test_a_wrap_under_a_condition_is_active_on_several_ranks(before, after, asked):
    wrap = f"ddp.unprefixed(ddp.parallelize(net), unless={asked})" if asked else "ddp.parallelize(net)"
    assert converted(f"if {before}:\n    {WRAP}\nfit()") == f"if {after}:\n    model = {wrap}\nfit()"


def test_code_that_depends_on_the_wrap_follows_it():
    code = """
        if cfg.n_gpu > 1:
            model = nn.DataParallel(model)
        if cfg.n_gpu > 1:
            loss = loss.mean()
        keep(model.module if cfg.parallel else model)
    """
    result = converted(cleandoc(code))
    assert result.count("if ddp.device_count(cfg.n_gpu) > 1:") == 2
    assert "model.module if cfg.parallel or ddp.is_distributed() else model" in result


def test_a_wrap_that_needs_a_gpu_stays_off_on_cpu_ranks():
    code = "if use_cuda:\n    net = nn.DataParallel(net.cuda())\nif use_cuda:\n    keep(net.module)"
    assert converted(code) == code.replace("nn.DataParallel", "ddp.parallelize")


@pytest.mark.parametrize(
    ("test", "after"),
    [
        ("torch.cuda.device_count() > 1", "ddp.real_gpus(ddp.device_count()) > 1"),
        ("cfg.n_gpu > 1", "ddp.real_gpus(ddp.device_count(cfg.n_gpu)) > 1"),
        ("cfg.parallel", "cfg.parallel or (ddp.is_distributed() and torch.cuda.is_available())"),
        ("use_cuda and cfg.n_gpu > 1", "use_cuda and ddp.device_count(cfg.n_gpu) > 1"),
    ],
)
def test_and_so_does_the_code_that_unwraps_it(test, after):
    code = f"if use_cuda and {test}:\n    net = nn.DataParallel(net)\nif {test}:\n    keep(net.module)"
    assert converted(code).endswith(f"if {after}:\n    keep(net.module)")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            """
            a = torch.utils.data.DataLoader(d, num_workers=2,
                                            # why
                                            sampler=Sampler(d,
                                                            8), key=f(
                                                1),
                                            )
            """,
            """
            a = ddp.DataLoader(d, num_workers=2,
                               # why
                               sampler=Sampler(d,
                                               8), key=f(
                                   1),
                               )
            """,
        ),
        ("os.rename(a,\n          b)", "ddp.once(os.rename, a,\n         b)"),
        (
            "with open(a,\n          'w') as f:\n    g(a,\n      b)",
            "with ddp.open_once(a,\n                   'w') as f:\n    g(a,\n      b)",
        ),
        ("torch.save(\n           a,\n           b)", "ddp.save(\n           a,\n           b)"),
        ("torch.save(a,\n    b)", "ddp.save(a,\n    b)"),
        ("torch.save({\n    1: 2,\n}, b)", "ddp.save({\n    1: 2,\n}, b)"),
        ("torch.save('''a\n           b''', c)", "ddp.save('''a\n           b''', c)"),
    ],
)
def test_aligned_lines_stay_aligned_and_hanging_ones_stay(before, after):
    before, after = (dedent(code).strip() for code in (before, after))
    assert converted(f"{WRAP}\n{before}") == f"model = ddp.parallelize(net)\n{after}"


@pytest.mark.parametrize(
    ("code", "is_shared"),
    [
        ("classes = list(set(names))", True),
        ("seen = {a for a in names}\nfor name in seen:\n    use(name)", True),
        ("words = sorted(set(text), key=counts.get)", True),
        ("commonest = max(set(votes), key=votes.count)", True),
        ("for name in old.keys() & new.keys():\n    use(name)", True),
        ("classes = sorted(set(names))", False),
        ("classes = sorted(old.keys() - new.keys())", False),
        ("seen = set()\nseen.add(a)\nuse(a in seen, len(seen))", False),
    ],
)
def test_hash_seeds_are_shared_where_the_order_of_a_set_shows(code, is_shared):
    files = rewritten({"train.py": f"{IMPORTS}{WRAP}\n{code}\nfit()\n".encode()}, "ddp")
    assert (b"ddp.share_hash_seed()" in files["train.py"]) == is_shared


LOADERS = """\
import torch
from torch.utils.data import DataLoader, Dataset
train = DataLoader(a, num_workers=2)
test = DataLoader(b, num_workers={})
model = torch.nn.DataParallel(net)
fit()
"""


@pytest.mark.parametrize(("workers", "imported"), [(2, "Dataset"), (0, "DataLoader, Dataset")])
def test_the_loaders_import_goes_with_its_last_use(workers, imported):
    result = rewritten({"train.py": LOADERS.format(workers)}, "ddp")["train.py"].decode()
    assert f"from torch.utils.data import {imported}\n" in result


def test_the_finding_names_the_loaders_that_every_rank_runs():
    messages = [findings({"train.py": LOADERS.format(workers)}, "ddp")[0].message for workers in (0, 2)]
    assert "every rank loads every sample at train.py:4:" in messages[0]
    assert "Every rank" not in messages[1]


def test_a_scripts_only_wrap_is_split_whatever_its_device_ids():
    assert converted("fit(nn.DataParallel(net, [0]))") == "fit(ddp.parallelize(net, [0]))"


def test_a_script_that_asks_for_one_gpu_everywhere_is_told_so():
    build = "import torch\ndef build(gpus):\n    return torch.nn.DataParallel(net) if gpus > 1 else net\n"
    files = rewritten({"train.py": build + "fit(build(gpus=1))"}, "ddp")
    assert b"if gpus > 1 else" in files["train.py"]
    assert ["splits no model" in finding.message for finding in findings(files, "ddp")] == [True]


FLAGGED = "if cfg.multi_gpu:\n    model = nn.DataParallel(net)\n"


@pytest.mark.parametrize(
    ("code", "is_forced"),
    [
        ("if cfg.multi_gpu:\n    loss = loss.mean()", True),
        ("keep(model.module.state_dict() if cfg.multi_gpu else model.state_dict())", True),
        ("if cfg.multi_gpu:\n    ids = cfg.devices.split(',')", True),
        ("if cfg.multi_gpu:\n    key = key.split('.', 1)[1]", False),
        ("start = 7 if cfg.multi_gpu else 0", False),
        ("if cfg.multi_gpu:\n    weights = strip(weights)", False),
        ("if cfg.multi_gpu:\n    model.module.load_state_dict({k[7:]: v for k, v in old.items()})", False),
    ],
)
def test_a_test_of_the_flag_that_may_rename_keys_keeps_its_outcome(code, is_forced):
    assert converted(FLAGGED + code).count("ddp.is_distributed()") == 1 + is_forced


@pytest.mark.parametrize(
    ("code", "is_forced"),
    [
        ("bare = model.module if isinstance(model, nn.DataParallel) else model", True),
        ("if hasattr(model, 'module'):\n    model = model.module", True),
        ("if isinstance(model, nn.DataParallel):\n    state = {k[7:]: v for k, v in state.items()}", False),
        ("if hasattr(model, 'module'):\n    state = add_prefix(state)", False),
        ("is_wrapped = isinstance(model, nn.DataParallel)", False),
    ],
)
def test_a_script_that_infers_the_keys_from_the_wrapper_needs_its_flag(code, is_forced):
    script = f"from torch import nn\n{FLAGGED}{code}\nfit()"
    result = engine.rewrite(as_files({"train.py": script}), Options())
    assert (b"ddp.is_distributed()" in result.changes["train.py"]) == is_forced
    assert ["only if `cfg.multi_gpu`" in note.message for note in result.notes] == [True] * (not is_forced)


def test_one_gpu_may_be_asked_for_by_a_slice_or_in_a_dict():
    assert "ddp.as_listed(ids[:1])" in converted("fit(nn.DataParallel(a, ids), nn.DataParallel(b, ids[:1]))")
    build = "def build(cfg):\n    return nn.DataParallel(net) if cfg['gpus'] > 1 else net\n"
    assert "if cfg['gpus'] > 1 else" in converted(build + "fit(build({'gpus': 1}), build(config))")


COLLATING = """
    import torch
    def collate(samples, pad=0):
        torch.save(samples, name)
    class Collator:
        def __call__(self, samples):
            torch.save(samples, name)
"""


@pytest.mark.parametrize(
    ("code", "per_rank"),
    [
        ("load(data, collate_fn=batches.collate)", 1),
        ("load(data, collate_fn=functools.partial(batches.collate, pad=1))", 1),
        ("collator = batches.Collator()\nload(data, collate_fn=collator)", 1),
        ("load(data, collate_fn=np.collate)\nbatches.collate(data), batches.Collator()(data)", 0),
    ],
)
def test_each_rank_keeps_the_files_that_its_collate_function_writes(code, per_rank):
    script = f"{IMPORTS}import batches, functools\n{WRAP}\n{code}"
    files = rewritten({"train.py": script, "batches.py": COLLATING}, "ddp")
    assert files["batches.py"].count(b"ddp.write_atomically(") == per_rank


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=functools.partial(prefetch, 1))",
        "threading.Thread(target=lambda: prefetch(1))",
        "futures.ThreadPoolExecutor().map(prefetch, items)",
    ],
)
def test_however_a_thread_is_given_its_function_it_takes_the_ranks_gpu(start):
    code = f"{WRAP}\nimport functools, threading\ndef prefetch(item):\n    queue.put(x.cuda())\n{start}"
    assert "def prefetch(item):\n    ddp.use_own_gpu()" in converted(code)
