"""Which programs get the wrapper that sums the gradients itself, and which helpers wait for nobody."""

import pytest

from tests.helpers import findings, rewritten

SCRIPT = """\
import signal, sys, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.codes = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        {inside}
        return self.layer(x)

model = nn.DataParallel(Net())
x = torch.ones(8, 4, requires_grad=True)
loss = model(x).sum()
{outside}
"""


def converted(inside="pass", outside="loss.backward()"):
    files = rewritten({"train.py": SCRIPT.format(inside=inside, outside=outside)}, "ddp")
    assert not findings(files, "ddp")
    return files


@pytest.mark.parametrize(
    ("place", "code", "needs_fallback"),
    [
        ("outside", "torch.autograd.grad(loss, model.parameters())", True),
        ("outside", "own = list(model.parameters()); torch.autograd.grad(loss, own)", True),
        ("outside", "model.module.codes.register_hook(clip)", True),
        ("outside", "model.module.layer.register_full_backward_pre_hook(clip)", True),
        ("outside", "loss.backward(create_graph=True)", True),
        ("outside", "table = nn.Embedding(4, 4, sparse=True)", True),
        ("inside", "x = checkpoint(self.layer, x)", True),
        ("inside", "self.codes.data.mul_(0.9)", True),
        ("inside", "self.codes.data += 1", True),
        ("inside", "self.codes.data = x[0]; self.codes.data[0] = 0", True),
        ("inside", "self.codes.data = x[0]; x = checkpoint(self.layer, x, use_reentrant=False)", True),
        ("inside", "self.codes.data = x[0]", False),
        ("inside", "x -= 0.5", True),
        ("outside", "torch.autograd.grad(loss, x, create_graph=True)", False),
        ("outside", "loss.backward(retain_graph=True); model.module.codes.data.clamp_(-1, 1)", False),
        ("outside", "def unused(): loss.register_hook(clip)", False),
        ("inside", "torch.autograd.grad(self.layer(x).sum(), self.layer.weight)", False),
        ("inside", "x = checkpoint(self.layer, x, use_reentrant=False)", False),
        ("inside", "self.mean.data.mul_(0.9)", False),
        ("inside", "x = x * 2; x -= 0.5", False),
    ],
)
def test_only_what_stock_ddp_cannot_serve_gets_the_fallback(place, code, needs_fallback):
    files = converted(**{place: code})
    assert (b"ddp.DataParallel(" in files["train.py"]) == needs_fallback
    assert (b"import DistributedDataParallel" in files["ddp_support.py"]) != needs_fallback


@pytest.mark.parametrize(
    ("backward", "needs_fallback"),
    [
        ("return g.clamp(-1, 1)", True),
        ("h = g * 2; return torch.tanh(h.t())", True),
        ("return g * (g > 0)", True),
        ("return g / g.sum()", True),
        ("return g * g", True),
        ("return g + 0.1 * ctx.x.sign()", True),
        ("out = ctx.x.sign(); out += g; return out", True),
        ("return clipped(g)", True),
        ("return tuple(it.clamp(-1, 1) for it in (g, g))", True),
        ("out = ctx.x.clone(); out[:, :2] = g[:, :2]; return out.clamp(-1, 1)", True),
        ("out = ctx.x.clone(); out.copy_(g); return out.clamp(-1, 1)", True),
        ("out = 1 - ctx.x * ctx.x; out *= g; return out", False),
        ("return extension.layer_norm_backward(g, ctx.x)", False),
        ("return ctx.gradient, None", True),
        ("return -ctx.alpha * g / ctx.x.norm()", False),
        ("out = g.clone(); out[ctx.x.abs() > 1] = 0; return out", False),
        ("out = g.new_zeros(4); out += g; return out", False),
        ("return g - g.mean(0) if g.size(0) > 1 else g", False),
        ("raise NotImplementedError", False),
    ],
)
def test_a_custom_backward_needs_it_unless_it_is_linear(backward, needs_fallback):
    outside = f"""def clipped(value): return value.clamp(-1, 1)
class Op(torch.autograd.Function):
    def forward(ctx, x): return x
    def backward(ctx, g): {backward}"""
    assert (b"ddp.DataParallel(" in converted("x = Op.apply(x)", outside)["train.py"]) == needs_fallback


def test_a_hook_that_is_added_later_changes_the_wrapper():
    files = converted()
    files["train.py"] += b"x.register_hook(clip)\n"
    assert b"ddp.DataParallel(Net())" in rewritten(files, "ddp")["train.py"]


def test_the_wrapper_follows_what_is_added_to_forward():
    files = converted()
    for line, helper in (
        (b"self.codes.data = x[0]", b"parallelize_rebinding"),
        (b"self.codes.data.mul_(2)", b"DataParallel"),
    ):
        files["train.py"] = files["train.py"].replace(b"pass\n", line + b"; pass\n")
        files = rewritten(files, "ddp")
        assert b"model = ddp." + helper + b"(Net())" in files["train.py"]
        assert not findings(files, "ddp")


def test_a_handler_runs_on_every_rank_but_a_timer_on_its_own():
    lines = (
        f"signal.signal(signal.{it})" for it in ("SIGTERM, save", "SIGALRM, stop", "SIGINT, signal.SIG_IGN")
    )
    text = converted(outside="\n".join(lines))["train.py"]
    assert (text.count(b"ddp.on_signal(signal.SIGTERM"), text.count(b"on_signal")) == (1, 1)


@pytest.mark.parametrize(("method", "is_stream"), [("flush", True), ("reset", False)])
def test_a_stream_that_opens_its_file_waits_for_nobody(method, is_stream):
    tee = f"""class Tee:
    def write(self, text):
        with open("log.txt", "a") as file:
            file.write(text)
    def {method}(self): pass
sys.stdout = Tee()
sys.stdout.write("a")"""
    assert (b"@ddp.unsynchronized()\n    def write" in converted(outside=tee)["train.py"]) == is_stream


@pytest.mark.parametrize(("body", "uses_gpu"), [("queue.put(x.cuda())", True), ("print('alive')", False)])
def test_a_thread_that_uses_a_gpu_takes_the_ranks(body, uses_gpu):
    text = converted(
        outside=f"def work():\n    {body}\nimport threading\nthreading.Thread(target=work).start()"
    )
    assert (b"def work():\n    ddp.use_own_gpu()" in text["train.py"]) == uses_gpu
