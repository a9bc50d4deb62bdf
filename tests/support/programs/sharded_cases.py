"""Sharded training loops, each of which returns everything that it computed.

Started alone they run on the real nn.DataParallel with whole batches.
"""

import random
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from codemods.support import meeting
from codemods.support.job import is_distributed, rank, world_size
from codemods.support.shards import Shards
from codemods.support.unprefixed import unprefixed
from codemods.support.wrapper import parallelize

CASES = {}


def case(function):
    CASES[f"sharded_{function.__name__}"] = function
    return function


class Net(nn.Module):
    def __init__(self, function=None, middle=None):
        super().__init__()
        self.a, self.b, self.spare = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(4, 3)
        self.middle = middle or nn.Tanh()
        self.function = function or (lambda m, x: m.b(m.middle(m.a(x))))
        self.calls = 0
        self.cuda()

    def forward(self, x):
        return self.function(self, x)


def labelled(count=41, batch=12, **options):
    data = TensorDataset(torch.randn(count, 4), torch.randint(3, (count,)))
    return DataLoader(data, batch, shuffle=True, **options)


def cross_entropy(shards, outputs, y):
    return shards.loss(F.cross_entropy, outputs, y)


def train(
    loss_of=cross_entropy, module=None, loader=None, between=None, every=1, sliced=True, wrap=parallelize
):
    module = module or Net()
    model = wrap(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    shards, history, was_sliced = Shards(loader or labelled(), model), [], False
    for _ in range(3):
        for x, y in shards:
            x, y = x.cuda(), y.cuda()
            loss = loss_of(shards, shards.run(model, x), y)
            was_sliced |= len(x) < len(shards.sized(x))
            loss.backward()
            grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
            history.append([loss.detach(), len(shards.sized(x)), grads])
            if len(history) % every == 0:
                optimizer.step()
                optimizer.zero_grad()
            if between:
                history[-1].append(between(model, len(history)))
    assert was_sliced == (sliced and is_distributed())
    return history, dict(model.state_dict()), module.calls, torch.rand(1)


@case
def uneven_batches_and_an_unused_layer():
    return train()


@case
def last_batch_leaves_a_rank_idle():
    return train(loader=labelled(37))


@case
def batch_norm_and_dropout():
    return train(module=Net(middle=nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())), loader=labelled(44))


def with_void_labels(criterion, void):
    labels = torch.randint(3, (48,))
    labels[:6] = labels[12:18] = labels[42:] = labels[27] = void  # all of a rank's, in most batches
    loader = DataLoader(TensorDataset(torch.randn(48, 4), labels), 12)
    return train(lambda shards, outputs, y: shards.loss(criterion.cuda(), outputs, y), loader=loader)


@case
def ignored_labels():
    return with_void_labels(nn.CrossEntropyLoss(ignore_index=7, label_smoothing=0.1), 7)


@case
def class_weights_and_ignored_labels():
    return with_void_labels(nn.NLLLoss(torch.tensor([0.2, 1, 5]), ignore_index=7), 7)


@case
def a_class_that_weighs_nothing():
    return with_void_labels(nn.CrossEntropyLoss(torch.tensor([0.0, 1, 5]), label_smoothing=0.1), 0)


@case
def sums_roots_and_a_penalty():
    module = Net()

    def loss_of(shards, outputs, y):
        target = F.one_hot(y, 3).double()
        loss = shards.loss(nn.MSELoss(), outputs, target)
        loss += 0.1 * shards.loss(F.l1_loss, outputs, target, reduction="sum")
        return loss.sqrt() + 0.01 * module.a.weight.square().sum()

    return train(loss_of, module)


@case
def losses_that_need_the_whole_batch():
    def loss_of(shards, outputs, y):
        paired = shards.loss(F.mse_loss, outputs[:, :1], y.double())  # broadcasts to all pairs of samples
        own = shards.loss(lambda a, b: (a @ a.T).softmax(0)[0] @ b.double(), outputs, y)
        return paired + own + cross_entropy(shards, outputs, y)

    return train(loss_of)


@case
def accumulation():
    return train(every=2)


@case
def attribute_and_buffer_written_in_forward():
    def forward(m, x):
        m.calls += 1
        m.scale.mul_(0.9).add_(x.abs().mean())
        return m.spare(x) * m.scale * m.calls

    module = Net(forward)
    module.register_buffer("scale", torch.ones(3).cuda())
    return train(module=module)


@case
def evaluation_freezing_and_a_trip_to_the_cpu():
    def between(model, step):
        model.module.a.requires_grad_(step != 5)
        if step == 7:
            model.cpu().cuda()
        with torch.no_grad():
            scores = model.eval()(torch.randn(5, 4))
        model.train()
        return scores

    return train(module=Net(middle=nn.BatchNorm1d(6)), loader=labelled(48), between=between)


@case
def gradient_hook():
    module = Net()
    module.a.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return train(module=module)


@case
def hook_on_an_activation_and_a_rebound_weight():
    def forward(m, x):
        m.b.weight.data = m.b.weight.data / 2
        hidden = m.a(x)
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return m.b(hidden)

    return train(module=Net(forward))


@case
def parameter_that_is_written_late():
    def forward(m, x):
        if m.calls > 5:
            m.centre.lerp_(x.mean(0), 0.5)
        return m.spare(x - m.centre)

    module = Net(forward)
    module.centre = nn.Parameter(torch.zeros(4).cuda(), requires_grad=False)
    return train(module=module, between=lambda model, step: setattr(module, "calls", step))


@case
def outputs_gathered_for_a_metric_and_then_for_the_loss():
    def loss_of(shards, outputs, y):
        with torch.no_grad():
            shards.whole(outputs).argmax(1)
        return cross_entropy(shards, outputs, y) + shards.whole(outputs).std()

    return train(loss_of)


@case
def squeezed_slices_of_one_sample():
    def loss_of(shards, outputs, y):
        return shards.loss(F.mse_loss, outputs[:, 0].squeeze(-1), y.double())

    ranks = len(parallelize(Net()).device_ids)
    loaders = labelled(6 * ranks - 1, 2 * ranks), labelled(2 * ranks, ranks)
    return [train(loss_of, loader=loader) for loader in loaders]


@case
def dataset_with_a_generator_of_its_own():
    loader = labelled()
    loader.dataset.transforms = [{"noise": random.Random(0)}]
    return train(loader=loader, sliced=False)


@case
def datasets_that_differ_between_the_ranks():
    loader = labelled()
    loader.dataset.files = ["a", "b"][:: -1 if rank() else 1]
    return train(loader=loader, sliced=False)


@case
def reentrant_checkpointing():
    return train(module=Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)))


@case
def own_collate_function():
    def centred(samples):
        x, y = map(torch.stack, zip(*samples))  # noqa: B905
        return x - x.mean(0), y

    return train(loader=labelled(collate_fn=centred), sliced=False)


@case
def weighted_sampler_and_workers():
    data = labelled().dataset
    sampler = WeightedRandomSampler(torch.rand(len(data)), 35)
    return train(loader=DataLoader(data, 12, sampler=sampler, num_workers=2))


@case
def persistent_workers_that_also_serve_an_evaluation():
    loader = labelled(num_workers=1, persistent_workers=True)
    return train(loader=loader, between=lambda model, step: step % 4 or [y for _, y in loader], sliced=False)


@case
def sampler_that_follows_the_loop():
    """It is read as far ahead as the original's workers read it."""

    class Curriculum:
        limit = 5

        def __len__(self):
            return 12 * 14

        def __iter__(self):
            return (int(torch.randint(self.limit, ())) for _ in range(len(self)))

    loader = DataLoader(labelled(60).dataset, 12, sampler=Curriculum(), num_workers=5)
    return train(loader=loader, between=lambda model, step: setattr(loader.sampler, "limit", 5 + step))


class Named(Dataset):
    loads = 0

    def __len__(self):
        return 13

    def __getitem__(self, index):
        self.loads += 1
        return {"name": f"n{index}", "pair": (torch.full((4,), float(index)), index)}


@case
def whole_batches_with_strings():
    shards = Shards(DataLoader(Named(), 6, shuffle=True), parallelize(Net()))
    return [(shards.whole(batch), len(shards.sized(batch["name"]))) for batch in shards]


@case
def each_sample_is_loaded_once():
    data = Named()
    list(Shards(DataLoader(data, 6, drop_last=True), parallelize(Net())))
    return data.loads * world_size()


class Noisy(Dataset):
    """Seeds itself by the worker's number, as some datasets do."""

    def __init__(self, own_seed):
        self.own_seed = own_seed

    def __len__(self):
        return 18

    def __getitem__(self, index):
        if self.own_seed:
            self.own_seed = random.seed(torch.utils.data.get_worker_info().id)
        return torch.tensor([random.random(), torch.rand(()).item()])


@case
def no_augmentation_is_repeated():
    model, counts = parallelize(Net()), []
    for own_seed, workers, epochs in ((False, 0, 2), (False, 1, 2), (True, 1, 1)):
        shards = Shards(DataLoader(Noisy(own_seed), 6, num_workers=workers), model)
        draws = torch.cat([shards.whole(batch) for _ in range(epochs) for batch in shards])
        counts.append(len(draws.unique()))
    return counts


class HostReads(torch.overrides.TorchFunctionMode):
    """Counts the calls that make the host wait for the GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__"):
            self.count += args[0].is_cuda
        return function(*args, **(kwargs or {}))


@case
def nothing_is_gathered_in_a_step():
    """Beside the gradients: three short meetings, a sum for the loss, and one read of the GPU in 8 steps."""
    model = parallelize(Net())
    shards, steps = Shards(labelled(12 * 24), model), []
    for x, y in shards:
        kinds = "all_gather", "all_reduce", "broadcast"
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in kinds}
        own = {"_swap": mock.Mock(wraps=meeting._swap)}
        with mock.patch.multiple(dist, **spies), mock.patch.multiple(meeting, **own), HostReads() as reads:
            cross_entropy(shards, shards.run(model, x.cuda()), y.cuda()).backward()
        steps.append([spy.call_count for spy in (*own.values(), *spies.values())] + [reads.count])
    if is_distributed():
        assert sorted(steps[-8:]) == [[3, 0, 1, 0, 0]] * 7 + [[3, 0, 1, 0, 1]], steps
    return len(steps)


@case
def wrap_that_keeps_the_bare_keys():
    history, state, *_ = train(wrap=lambda net: unprefixed(parallelize(net), unless=not is_distributed()))
    assert all(key.startswith("module.") != is_distributed() for key in state)
    return history, list(state.values())


@case
def input_edited_in_place():
    model, seen = parallelize(Net(lambda m, x: m.spare(x.mul_(2)))), []
    shards = Shards(labelled(), model)
    for x, _ in shards:
        x = x.cuda()
        shards.loss(F.mse_loss, shards.run(model, x), x[:, :3]).backward()
        seen.append(shards.whole(x))
    return seen, model.module.spare.weight.grad
