"""Whatever names a GPU by number gets the rank's own, at the fewest places."""

import re

import pytest

from codemods.rules.ddp.edits.changes import has_earlier_support
from tests.helpers import findings, project_of, rewritten

HEAD = "import argparse, clip, faiss, torch, yaml\nmodel = torch.nn.DataParallel(net)\n"
OPTION = "parser = argparse.ArgumentParser()\nparser.add_argument('--device', default='cuda:0'{})\n"
OPTION += "args = parser.parse_args()\n"


def converted(code, **others):
    files = {f"{name}.py": text for name, text in others.items()}
    result = rewritten({"train.py": f"{HEAD}{code}\nfit()\n".encode(), **files}, "ddp")
    return result["train.py"].decode().partition("ddp.parallelize(net)\n")[2].removesuffix("\nfit()\n")


def marked(code):
    """Before and after, for code in which «...» is what passes through `own_device`."""
    return re.sub("[«»]", "", code), code.replace("«", "ddp.own_device(").replace("»", ")")


@pytest.mark.parametrize(
    "code",
    [
        "x.to(«'cuda:0'»), x.cuda(«0»), x.to(«0»), x.cuda(device=«0»), torch.ones(2, device=«0»)",
        "d = torch.device('cuda', «0»)\nx.to(d), y.to(d)",
        "d = torch.device(«'cuda:0'» if ok else 'cpu')\nx.to(d), y.cuda(d)",
        "d = torch.device(«'cuda:0' if ok else 'cuda:1'»)",
        "d = «'cuda:0' if ok else 'cuda:1'»\nx.to(d)",
        "d = «'cuda:0'»\nx.to(d), y.to(d), torch.device(d)",
        "torch.cuda.set_device(«0»)\nwith torch.cuda.device(«0»):\n    pass",
        "torch.load(path, map_location=«'cuda:0'»), torch.load(path, lambda s, _: s.cuda(«0»))",
        "use(«f'cuda:{n}'», «'cuda:%d' % n», «'cuda:' + s», «'cuda:{}'.format(n)»)",
        "def run(x, device=«'cuda:0'»):\n    return x.to(device), y.to(device)\nrun(x)",
        "def run(x, device=«0»):\n    return x.to(device), y.to(device)\nrun(x)",
        "def run(x, gpu=0):\n    return x.to(«gpu»), names[gpu]\nrun(x)",
        "class Config:\n    device: str = «'cuda:0'»\nuse(Config())",
        "use({'device': «'cuda:0'», 'lr': 0}, {'device': «0»})",
        "clip.load(name, «'cuda:0'»), clip.load(name, «cfg.device»), clip.load(name, «cfg['device']»)",
        "pipeline(name, device=«0»), load(name, device_map={'': «0»})",
        "c = faiss.GpuIndexFlatConfig()\nc.device = «0»",
        "c = yaml.safe_load(f)\nx.to(«c['device']»), x.to(«c.get('device')»), x.to(«c.device»)",
        "x.to(«cfg.train.device»)",
        "cfg.device = torch.device(«cfg.device»)\nx.to(cfg.device), y.to(cfg.device)",
        "if not ok:\n    cfg.device = 'cpu'\nx.to(«cfg.device»)",
        "def pick():\n    return «'cuda:0'»\nx.to(pick())",
        "def pick():\n    return 0\nx.to(«pick()»)",
        "def pick():\n    return «'cuda:0'», 2\ndevice, n = pick()\nx.to(device)",
        "device, n = clip.pick()\nx.to(«device»)",
        "for i in gpu_ids:\n    x.to(«i»)",
        "devices = [«'cuda:%d' % i» for i in ids]\nfor device, x in zip(devices, xs):\n    x.to(device)",
        "class A:\n    def __init__(self, device):\n        self.device = «device»\n"
        "    def run(self):\n        x.to(self.device), y.to(self.device)\nA(**cfg)",
        "torch.cuda.synchronize(«0»), torch.cuda.max_memory_allocated(«0»)",
        "print(torch.cuda.memory_allocated(«0»), torch.cuda.get_device_name(«args.gpu»))",
        "print(f'{torch.cuda.memory_allocated(«0»)}')",
        "assert x.to(«0»).sum() == y.cuda(«0»).sum()",
        "seen[x.cuda(«0»)] = max(y.to(«'cuda:0'»))",
        # Comparisons
        "assert x.get_device() == «0» and x.device.index == «0» and torch.cuda.current_device() == «0»",
        "use(x.device == torch.device(«'cuda:0'»), str(x.device) != «'cuda:0'»)",
        "use(x.get_device() == «args.gpu»)",
        "gpu = x.get_device()\nuse(gpu == «0»)",
        "device = «'cuda:0'» if ok else 'cpu'\nx.to(device)\nuse(device == «'cuda:0'»)",
        "device = 'cuda:0'\nx.to(«device»)\nuse(device == 'cuda:1')",
        "device = 0\nx.to(«device»)\nuse(device == 0)",
        "device = torch.device(cfg.gpu)\nx.to(«device»)\nuse(device.index == 0)",
        "x.cuda(«args.gpu»)\nuse(args.gpu == 0)",
        OPTION.format("") + "x.to(«args.device»)\nuse(args.device == 'cuda:0')",
        OPTION.format("") + "x.to(«args.device»)\nuse(f'runs/{args.device}')",
        # Look-alikes
        "x.cuda(), x.to('cuda'), x.to(torch.device('cuda')), x.to('cpu'), x.to(-1), x.cuda(None)",
        "x.to(y.device).to(torch.half).to(y).to(y.dtype).cuda(non_blocking=True).cuda(y.get_device())",
        "x.to(torch.cuda.current_device()), x.to(next(net.parameters()).device), x.cuda(y.device.index)",
        "torch.cuda.get_device_name(0), torch.cuda.get_device_properties('cuda:0')",
        "print('cuda:0', f'cuda:{n}', 'on cuda:0', 'cuda: %s' % ok, torch.device('cuda:0'))",
        "name.startswith('cuda:0'), name.replace('cuda:0', 'cpu'), sizes['cuda:0'], {'cuda:0': 1}",
        "parser.add_argument('--where', help='cuda:0', choices=['cuda:0', 'cpu'])",
        "use(x.device == y.device, x.get_device() >= 0, x.get_device() == -1, x.device.type == 'cuda')",
        "def run(x, device):\n    return x.to(device)\nrun(x, torch.device('cuda'))",
        "def make(device):\n    x.to(device)\ndef run(**more):\n    make(**more)\nrun(device='cuda')",
        "class A(clip.Model):\n    def run(self):\n        x.to(self.device)\nA()",
    ],
)
def test_devices(code):
    before, after = marked(code)
    assert converted(before) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            OPTION.format("") + "x.to(args.device), torch.device(args.device)",
            OPTION.format(", type=ddp.own_device") + "x.to(args.device), torch.device(args.device)",
        ),
        (
            "def run(device):\n    x.to(device), y.to(device)\nrun(**cfg)",
            "def run(device):\n    device = ddp.own_device(device)\n"
            "    x.to(device), y.to(device)\nrun(**cfg)",
        ),
        (
            "last = torch.cuda.device_count() - 1\nx.to(last), gpus[last]",
            "last = ddp.device_count() - 1\nx.to(ddp.own_device(last)), gpus[last]",
        ),
        (
            "where = None if ok else 'cpu'\ntorch.load(path, where)",
            "where = None if ok else 'cpu'\nddp.load(path, where)",
        ),
        (
            "torch.nn.DataParallel(a.to('cuda:0'), device_ids=['cuda:0', 'cuda:1'])",
            "ddp.parallelize(a.to(ddp.own_device('cuda:0')), device_ids=['cuda:0', 'cuda:1'])",
        ),
    ],
)
def test_other_edits(before, after):
    assert converted(before) == after


def test_a_device_from_an_imported_file_is_edited_there():
    code = "import conf\nfrom conf import device\nx.to(device), y.to(conf.device)"
    assert converted(code, conf="device = 'cuda:0'") == code


def test_a_default_does_not_say_what_a_setting_holds():
    code, after = marked("from conf import cfg\ndevice = «cfg.MODEL.DEVICE»\nx.to(device)")
    assert converted(code, conf="cfg.MODEL.DEVICE = 'cuda'") == after


def test_a_setting_from_a_file_that_is_loaded_by_path_is_edited_where_it_is_used():
    conf = "import torch\ndef get_config():\n    config.device = torch.device('cuda:0')"
    assert converted("x.to(config.device)", conf=conf) == "x.to(ddp.own_device(config.device))"


@pytest.mark.parametrize(
    ("support", "hides"),
    [
        ("def setup():\n    os.environ['CUDA_VISIBLE_DEVICES'] = gpu", True),
        ("def setup():\n    torch.cuda.set_device(gpu)", False),
        ("def unwrap(model):\n    return model", False),
    ],
)
def test_gpu_0_is_the_ranks_own_with_an_earlier_support_file(support, hides):
    script = "import torch\nimport ddp_support as ddp\nddp.setup()\nfit(ddp.parallelize(net))\n"
    script += "x.to('cuda:0'), x.cuda(0), x.get_device() == 0\nx.cuda(1)"
    files = {"train.py": script, "ddp_support.py": support.encode()}
    assert has_earlier_support(project_of(files)) == hides
    assert {finding.line for finding in findings(files, "ddp")} == ({6} if hides else {5, 6})
