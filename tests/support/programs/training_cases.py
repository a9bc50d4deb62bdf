"""Small training loops, each of which returns everything that it computed.

Started alone they run on the real nn.DataParallel, which is the reference for a run under torchrun.
"""

import collections
import contextlib
import copy
import io
import sys
import traceback

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from codemods.support import distributed
from codemods.support.devices import device_count, own_device
from codemods.support.fallback import DataParallel
from codemods.support.functional import data_parallel
from codemods.support.job import is_distributed, rank
from codemods.support.rebinding import parallelize_rebinding
from codemods.support.replication import parallel_apply, replicate
from codemods.support.startup import setup
from codemods.support.wrapper import load

CASES = {}
WRAP = [distributed.parallelize]
Pair = collections.namedtuple("Pair", "left right")


def parallelize(*args, **kwargs):
    return WRAP[-1](*args, **kwargs)


def fallback_case(function):
    """One that DistributedDataParallel cannot serve."""

    def run():
        WRAP.append(DataParallel)
        try:
            return function()
        finally:
            WRAP.pop()

    CASES[f"{function.__name__}_on_the_fallback"] = run
    return function


def stock_case(function):
    CASES[function.__name__] = function
    return function


def case(function):
    return fallback_case(stock_case(function))


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).cuda()


class Custom(nn.Module):
    """Two layers and a spare one, around any forward function."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.spare = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(4, 3)
        self.function = function
        self.cuda()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def train(model, step, sizes=(8, 7, 8, 8), extra=()):
    """`step` returns a loss to differentiate, or a detached one if it has done so itself."""
    parameters = [*model.parameters(), *extra]
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)
    history = []
    for size in sizes:
        optimizer.zero_grad()
        loss = step(torch.randn(size, 4).cuda(), torch.randint(3, (size,)).cuda())
        if loss.requires_grad:
            loss.backward()
        history.append([loss.detach(), [None if p.grad is None else p.grad.clone() for p in parameters]])
        optimizer.step()
    return history, dict(model.state_dict()), [p.detach() for p in extra]


def classify(module, **options):
    model = parallelize(module)
    return train(model, lambda x, y: F.cross_entropy(model(x), y), **options)


@case
def batch_norm():
    return classify(mlp(nn.BatchNorm1d(6)), sizes=(12, 11, 12))


@case
def tiny_batches():
    return classify(mlp(), sizes=(1, 2, 4, 1, 5))


@case
def dropout():
    return classify(mlp(nn.Dropout()), sizes=(8, 1, 8, 8)), torch.rand(3, device="cuda")


@case
def many_layers():
    return classify(mlp(*(nn.Linear(6, 6) for _ in range(20))))


@case
def spectral_and_weight_norm():
    return classify(mlp(nn.utils.spectral_norm(nn.Linear(6, 6)), nn.utils.weight_norm(nn.Linear(6, 6))))


@fallback_case
def parameters_that_forward_writes():
    def forward(m, x):
        m.rebound.data = m.rebound.data + x.mean(0)
        m.frozen.data.add_(x.mean(0))
        m.spare.weight.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
        hidden = m.a(x) + m.table((x[:, 0] > 0).long() + 2 * (x[:, 1] > 0))
        return m.b(hidden) * m.frozen[:3] + m.spare(hidden[:, :4] * m.rebound)

    module = Custom(forward)
    module.rebound, module.frozen = (nn.Parameter(torch.ones(4).cuda(), False) for _ in range(2))
    module.table = nn.Embedding(4, 6, max_norm=0.5).cuda().requires_grad_(False)
    model = parallelize(module)

    def step(x, y):
        with torch.no_grad():
            model(x)
        return F.cross_entropy(model(x), y)

    return train(model, step, sizes=(8, 7, 1, 8, 8, 8))


@stock_case
def parameters_that_forward_rebinds():
    def forward(m, x):
        m.u.data = F.normalize(m.spare.weight.data.T @ m.spare.weight.data @ m.u.data + x.mean(0), dim=0)
        m.b.weight.data = m.b.weight.data / 2
        return m.b(m.a(x)) + m.spare(x) / m.spare.weight.mv(m.u).norm()

    def step(x, y):
        if len(x) % 2:
            with torch.no_grad():
                model(x)
        for parameter in module.parameters():  # as a GAN does with its critic
            parameter.requires_grad = False
        frozen = model(x)
        for parameter in module.parameters():
            parameter.requires_grad = parameter is not module.u
        return F.cross_entropy(model(x) + model(-x) + frozen, y)

    module = Custom(forward)
    module.u = nn.Parameter(torch.ones(4).cuda(), requires_grad=False)
    module.a = torch.jit.script(module.a)
    model = parallelize_rebinding(module)
    assert isinstance(model, nn.parallel.DistributedDataParallel) == is_distributed()
    torch.save(parallelize_rebinding(mlp()), file := io.BytesIO())
    return train(model, step, sizes=(8, 7, 1, 8, 8)), b"codemods" in file.getvalue()


@case
def members_that_forward_registers():
    def forward(m, x):
        if not hasattr(m, "centre"):
            m.register_buffer("centre", x.mean(0))
        if not hasattr(m, "gain"):
            m.gain = nn.Parameter(x.std())
        if not hasattr(m, "squash"):
            m.squash = nn.LeakyReLU(x[0, 0].item())
        return m.spare(m.squash(x - m.centre) * m.gain)

    return classify(Custom(forward))


@case
def call_without_tensors():
    model = parallelize(Custom(lambda m, rows=2: m.a.weight[:rows]))
    return train(model, lambda x, y: model().sum() + model(3).square().sum() + model(rows=1).sum())


@case
def layers_that_two_wrappers_share():
    inner = parallelize(mlp(nn.BatchNorm1d(6)))
    model = parallelize(nn.Sequential(nn.Linear(4, 4).cuda(), inner.module))
    return train(model, lambda x, y: F.cross_entropy(model(x) + inner(x), y), sizes=(12, 12, 12))


@case
def gradient_of_the_input():
    model = parallelize(mlp())
    seen = []

    def step(x, y):
        x.requires_grad_()
        F.cross_entropy(model(x), y).backward()
        seen.append(x.grad.clone())
        return F.cross_entropy(model(x + 0.1 * x.grad.sign()), y)

    return train(model, step, sizes=(8, 7, 1)), seen


@case
def gradients_turned_on_inside_an_evaluation():
    def forward(m, x):
        with torch.enable_grad():
            return m.spare(x)

    model = parallelize(Custom(forward))

    def step(x, y):
        with torch.no_grad():
            model(x)
        return model(x).sum()

    return train(model, step)


@case
def layer_used_before_the_first_call():
    model = parallelize(nn.Linear(4, 4).cuda())
    return train(model, lambda x, y: F.cross_entropy(model(model.module(model.module(x))), y))


@case
def scripted_layer():
    return classify(mlp(torch.jit.script(nn.Linear(6, 6).cuda())))


@case
def summed_weighted_and_masked_loss():
    model, weight = parallelize(mlp()), torch.tensor([1.0, 3.0, 0.5]).cuda()
    return train(
        model, lambda x, y: F.cross_entropy(model(x), y, weight, ignore_index=1) + model(x).square().sum()
    )


@case
def contrastive_loss_with_outside_parameters():
    model, head = parallelize(mlp()), nn.Linear(3, 3).cuda()

    def step(x, y):
        z = head(model(x))
        loss = F.cross_entropy(z @ z.T, torch.arange(len(z)).cuda())
        loss.backward()
        nn.utils.clip_grad_norm_([*model.parameters(), *head.parameters()], 0.1)
        return loss.detach()

    return train(model, step, extra=list(head.parameters()))


@case
def parameters_used_inside_and_outside():
    model = parallelize(mlp())
    return train(model, lambda x, y: model(x).sum() + sum(p.abs().sum() for p in model.parameters()))


@case
def branch_that_depends_on_the_chunk():
    return classify(Custom(lambda m, x: m.spare(x) if x[0, 0] > 0 else m.b(m.a(x))), sizes=[6] * 8)


@case
def constant_output_on_some_chunks():
    model = parallelize(Custom(lambda m, x: m.a(x).mean() if x[0, 0] > 0 else x.new_zeros(())))
    return train(model, lambda x, y: model(x).mean(), sizes=[6] * 8)


@case
def nested_inputs_and_outputs():
    def forward(m, batch, scale, *, pair):
        z = m.b(m.a(batch["x"][0])) * scale
        return {"pair": Pair(z, None), "more": [z.sum(), (pair.left > 0, z[z[:, 0] > 0])]}

    model, seen = parallelize(Custom(forward)), []

    def step(x, y):
        out = model({"x": [x.cpu()], "name": "text"}, 2, pair=Pair(y, None))
        seen.append([out["pair"].right, *out["more"][1]])
        return out["pair"].left.mean() + out["more"][0].square().sum() + out["more"][1][1].sum()

    return train(model, step), seen


@case
def sequence_first():
    model = parallelize(nn.LSTM(4, 3).cuda(), dim=1)
    return train(model, lambda x, y: model(torch.stack([x, x.flip(0)]))[1][0].square().sum())


@case
def freezing_and_unfreezing():
    module = mlp()
    module[0].requires_grad_(False)
    model, flags = parallelize(module), iter([False, True, True, False, True])

    def step(x, y):
        module[0].requires_grad_(next(flags))
        return F.cross_entropy(model(x), y)

    return train(model, step, sizes=[6] * 5)


@case
def head_replaced_and_model_moved():
    model, results = parallelize(mlp()), []
    for _ in range(2):
        model.module[-1] = nn.Linear(6, 3).cuda()
        results.append(train(model, lambda x, y: F.cross_entropy(model(x), y)))
        model.cpu().cuda()
    return results


@case
def accumulation_and_two_backwards():
    model = parallelize(mlp())

    def step(x, y):
        out = model(x)
        out.square().mean().backward(retain_graph=True)
        F.cross_entropy(out, y).backward()
        model(x * 2)  # never differentiated
        return model(-x).sum()

    return train(model, step)


@case
def two_losses_with_a_step_between():
    model = parallelize(Custom(lambda m, x: (m.b(m.a(x)).mean(), m.spare(x).square().mean())))
    first = torch.optim.SGD(model.module.a.parameters(), lr=0.1)

    def step(x, y):
        one, two = model(x)
        one.mean().backward()
        first.step()
        return two.mean()

    return train(model, step)


@case
def chained_models_with_a_gradient_penalty():
    generator, critic = parallelize(nn.Linear(4, 4).cuda()), parallelize(mlp())

    def step(x, y):
        fake = generator(x)
        (slope,) = torch.autograd.grad(critic(fake).square().sum(), fake, create_graph=True)
        slope.norm(dim=1).sub(1).square().mean().backward(retain_graph=True)
        return critic(x).mean() - critic(fake).mean()

    return train(nn.ModuleList([generator, critic]), step, sizes=(8, 7, 2, 1))


@fallback_case
def autograd_grad_on_parameters():
    model = parallelize(mlp())

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        plain = torch.autograd.grad(loss, model.module[0].weight, retain_graph=True)[0]
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads) * plain.norm()

    return train(model, step, sizes=(8, 7, 1))


@fallback_case
def backward_to_some_inputs():
    model = parallelize(mlp())

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward(inputs=[model.module[0].bias])
        return loss.detach()

    return train(model, step)


@fallback_case
def gradient_hooks():
    module = mlp()
    module[0].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return classify(module)


@fallback_case
def hooks_on_accumulated_gradients():
    def clip(parameter):
        parameter.grad.clamp_(-0.02, 0.02)

    module = mlp()
    module[0].weight.register_post_accumulate_grad_hook(clip)
    return classify(module)


@case
def buffer_that_grows():
    def forward(m, x):
        m.bank.data = torch.cat([m.bank, x.detach()])
        return m.spare(x + m.bank.mean(0))

    module = Custom(forward)
    module.register_buffer("bank", torch.zeros(0, 4).cuda())
    return classify(module, sizes=(8, 7, 1, 8))


@case
def expanded_and_sparse_buffers():
    def forward(m, x):
        return m.spare(torch.sparse.mm(m.graph, x.T).T + m.grid.sum(0))

    module = Custom(forward)
    module.register_buffer("grid", torch.arange(4.0).cuda().expand(3, 4))
    module.register_buffer("graph", torch.eye(4).flip(0).to_sparse().cuda(), persistent=False)
    return classify(module)


@case
def head_that_is_widened_in_place():
    model, results = parallelize(mlp()), []
    for _ in range(3):
        results.append(train(model, lambda x, y: F.cross_entropy(model(x), y))[0])
        for parameter in model.module[-1].parameters():
            parameter.data, parameter.grad = torch.cat([parameter.data, parameter.data[:2] / 2]), None
    return results


@fallback_case
def new_layer_that_initialises_itself_from_its_first_batch():
    def forward(m, x):
        if m.is_new:
            m.spare.bias.data.copy_(x.mean(0)[:3])
        return m.spare(x)

    module, results = Custom(forward), []
    model = parallelize(module)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        module.is_new = False
        return loss

    for module.is_new in (False, True):
        module.spare = nn.Linear(4, 3).cuda()
        results.append(train(model, step)[0])
    return results


@case
def inner_loop_in_forward():
    def forward(m, x):
        (grad,) = torch.autograd.grad(m.spare(x).square().mean(), m.spare.weight, create_graph=True)
        return F.linear(x, m.spare.weight - 0.1 * grad)

    return classify(Custom(forward))


@fallback_case
def checkpointing():
    def forward(m, x, reentrant):
        rows = [checkpoint(m.b, row, use_reentrant=reentrant) for row in m.a(x)]
        return torch.stack(rows) + m.b.bias

    results = []
    for reentrant in (True, False):
        model = parallelize(Custom(forward))
        results.append(train(model, lambda x, y, m=model, r=reentrant: F.cross_entropy(m(x, r), y)))
    return results


@fallback_case
def sparse_embedding():
    model = parallelize(nn.Embedding(3, 2, sparse=True).cuda())
    model(torch.tensor([0, 2, 2, 0])).square().sum().backward()
    return model.module.weight.grad.is_sparse, model.module.weight.grad.to_dense()


@case
def mixed_precision():
    model, scaler = parallelize(mlp().float()), torch.amp.GradScaler("cuda")
    with torch.autocast("cuda"):
        out = model(torch.randn(6, 4).float().cuda())
    scaler.scale(out.float().square().mean()).backward()
    return str(out.dtype), out.detach(), [(p.grad / 65536).half() for p in model.parameters()]


@case
def state_written_in_forward():
    def forward(m, x):
        m.calls += 1
        m.scale.mul_(0.9).add_(x.detach().abs().mean())
        return m.spare(x) * m.scale

    module = Custom(forward)
    module.calls = 0
    module.register_buffer("scale", torch.ones(3).cuda())
    return classify(module), module.calls


@case
def error_in_one_chunk():
    model = parallelize(Custom(lambda m, x: m.spare(x) * [1][int(x.max() > 50)]))

    def step(x, y):
        try:
            model(torch.cat([x, x[:1] + 100]))
        except IndexError:
            return model(x).sum()

    return train(model, step)


@case
def evaluation_and_a_copy():
    model = parallelize(mlp(nn.BatchNorm1d(6)))
    average = copy.deepcopy(model).eval()
    trained = train(model, lambda x, y: F.mse_loss(model(x), average(x * 2).detach()), sizes=(12, 12))
    with torch.inference_mode():
        return trained, isinstance(average, nn.DataParallel), model.eval()(torch.randn(5, 4)).clone()


@case
def pickled_wrapper():
    file = io.BytesIO()
    torch.save({"net": parallelize(mlp(nn.BatchNorm1d(6)))}, file)
    plain, model = (
        read(io.BytesIO(file.getvalue()), weights_only=False)["net"] for read in (torch.load, load)
    )
    facts = type(plain) is nn.DataParallel, b"codemods" in file.getvalue()
    return facts, train(model, lambda x, y: F.cross_entropy(model(x), y), sizes=(12, 12))


@fallback_case
def functional_and_hand_rolled():
    module = mlp(nn.BatchNorm1d(6))

    def step(x, y):
        devices = own_device(list(range(device_count())))
        parts = parallel_apply(replicate(module, devices), nn.parallel.scatter(x, devices))
        return nn.parallel.gather(parts, own_device(0)).square().mean() + F.cross_entropy(
            data_parallel(module, x, wrap=WRAP[-1]), y
        )

    return train(module, step, sizes=(12, 12))


@fallback_case
def subclass_with_its_own_scatter_and_gather():
    class Listed(DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            parts = inputs[0].tensor_split(len(device_ids))
            return [(part.cuda(index),) for part, index in zip(parts, device_ids, strict=True)], [{}] * len(
                device_ids
            )

        def gather(self, outputs, output_device):
            return [(out.cuda(output_device), note) for out, note in outputs]

    model = Listed(Custom(lambda m, x: (m.spare(x).softmax(0), len(x))))
    return train(model, lambda x, y: sum(out.square().sum() * size for out, size in model(x)))


@fallback_case
def input_edited_in_place():
    def forward(m, x, hidden, on_cpu):
        x -= 0.5
        hidden.data.mul_(2)
        return m.spare(x + hidden + on_cpu.add_(1))

    def step(x, y):
        hidden, on_cpu = x + 1, x.cpu()
        return (model(x, hidden, on_cpu) * (x + hidden + on_cpu.cuda())[:, :3]).mean()

    model = parallelize(Custom(forward))
    return train(model, step, sizes=(8, 7, 1, 8, 8))


@case
def outside_parameters_in_a_set():
    model, heads = parallelize(mlp()), [nn.Linear(3, 3).cuda() for _ in range(12)]
    for head in heads:
        nn.init.zeros_(head.bias)
    parameters = [p for head in heads for p in head.parameters()]
    optimizer = torch.optim.SGD(parameters[:: -1 if rank() else 1], 0.1)  # as a set might give them
    for _ in range(2):
        sum(head(model(torch.randn(6, 4))).square().mean() for head in heads).backward()
        optimizer.step()
    return [p.detach() for p in parameters]


@stock_case
def functional_form():
    module = mlp(nn.BatchNorm1d(6))
    return train(module, lambda x, y: F.cross_entropy(data_parallel(module, x), y), sizes=(12, 12))


@case
def two_forwards_and_then_their_backwards():
    model = parallelize(mlp(nn.BatchNorm1d(6)))

    def step(x, y):
        first, second = model(x), model(-x)
        model.module[0].weight.square().sum().backward()
        first.square().mean().backward()
        return F.cross_entropy(second, y)

    return train(model, step, sizes=(12, 12, 12))


@case
def checkpoint_around_the_wrapper_and_inside_it():
    def forward(m, x):
        return checkpoint(lambda hidden: m.b(F.dropout(hidden)), m.a(x), use_reentrant=False)

    model = parallelize(Custom(forward))
    torch.rand(1, device="cuda")  # a state that is restored to a fresh one counts as a new seed

    def step(x, y):
        outputs = [checkpoint(model, x.requires_grad_() * k, use_reentrant=True) for k in (1, 2)]
        return F.cross_entropy(sum(outputs) + torch.rand(3, device="cuda"), y)

    return train(model, step)


@stock_case
def trained_tensor_that_forward_finds_in_a_list():
    scales = [torch.ones(3, device="cuda", requires_grad=True)]
    return classify(Custom(lambda m, x: m.spare(x) * scales[0].to(x.device)), extra=scales)[1:]


@stock_case
def no_sync_and_a_communication_hook():
    model, buckets = parallelize(mlp()), []
    if is_distributed():
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        model.register_comm_hook(None, lambda _, bucket: buckets.append(1) or allreduce_hook(None, bucket))

    def step(x, y):
        with model.no_sync() if is_distributed() else contextlib.nullcontext():
            model(x).square().mean().backward()
        return F.cross_entropy(model(x), y)

    results = train(model, step)
    assert len(buckets) == 4 * is_distributed()
    return results


def main():
    import sharded_cases

    setup()
    torch.set_default_dtype(torch.float64)
    results = {}
    for name, function in {**CASES, **sharded_cases.CASES}.items():
        if not name.startswith(tuple(sys.argv[2:]) or ""):
            continue
        print(name, file=sys.__stderr__)  # for when a case hangs
        torch.manual_seed(len(name))
        try:
            results[name] = function()
        except Exception:
            results[name] = "failed: " + traceback.format_exc()
    torch.save(results, f"{sys.argv[1]}{rank()}.pt")


if __name__ == "__main__":
    main()
