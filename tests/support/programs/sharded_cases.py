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

from codemods.support.distributed import parallelize
from codemods.support.fallback import DataParallel
from codemods.support.job import is_distributed, rank, world_size
from codemods.support.losses import loss as whole_loss
from codemods.support.losses import run_apart
from codemods.support.shard import gather, run
from codemods.support.shards import shards
from codemods.support.unprefixed import unprefixed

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


def cross_entropy(outputs, y):
    return whole_loss(F.cross_entropy, outputs, y)


def train(
    loss_of=cross_entropy, module=None, loader=None, between=None, every=1, sliced=True, wrap=parallelize
):
    module = module or Net()
    model = wrap(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    loader, history, was_sliced = loader or labelled(), [], False
    for _ in range(3):
        for x, y in shards(loader):
            x, y = x.cuda(), y.cuda()
            loss = loss_of(run_apart(model, x), y)
            was_sliced |= not torch.is_tensor(x) and x.whole is None and len(x.rows) < len(x)
            loss.backward()
            grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
            history.append([loss.detach(), len(x), grads])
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
    return train(lambda outputs, y: whole_loss(criterion.cuda(), outputs, y), loader=loader)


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

    def loss_of(outputs, y):
        target = F.one_hot(gather(y), 3).double()
        loss = whole_loss(nn.MSELoss(), outputs, target)
        loss += 0.1 * whole_loss(F.l1_loss, outputs, target, reduction="sum")
        return loss.sqrt() + 0.01 * module.a.weight.square().sum()

    return train(loss_of, module)


@case
def losses_that_need_the_whole_batch():
    def loss_of(outputs, y):
        paired = whole_loss(F.mse_loss, outputs[:, :1], y.double())  # broadcasts to all pairs of samples
        own = whole_loss(lambda a, b: (a @ a.T).softmax(0)[0] @ b.double(), outputs, y)
        return paired + own + cross_entropy(outputs, y)

    return train(loss_of)


@case
def rows_that_are_scaled_sliced_and_folded():
    model, seen = parallelize(Net(middle=nn.BatchNorm1d(6))), []
    data = TensorDataset(torch.randn(20, 5, 2), torch.randint(3, (20, 2)))
    for x, y in shards(DataLoader(data, 13)):
        x = (x.cuda() / 2 - 1)[:, 1:].permute(0, 2, 1)
        seen += [x.shape, gather(x.squeeze().transpose(1, 2)), torch.is_tensor(x) != is_distributed()]
        outputs = run_apart(model, x.reshape(-1, 4))
        cross_entropy(outputs.view(-1, 3), y.cuda().view(-1)).backward()
        seen += [gather(x.transpose(0, 1)), gather(outputs.argmax(dim=1))]
    return seen, model.module.a.weight.grad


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
    return train(module=module, wrap=DataParallel)


@case
def hook_on_an_activation_and_a_rebound_weight():
    def forward(m, x):
        m.b.weight.data = m.b.weight.data / 2
        hidden = m.a(x)
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return m.b(hidden)

    return train(module=Net(forward), wrap=DataParallel)


@case
def parameter_that_is_written_late():
    def forward(m, x):
        if m.calls > 5:
            m.centre.lerp_(x.mean(0), 0.5)
        return m.spare(x - m.centre)

    module = Net(forward)
    module.centre = nn.Parameter(torch.zeros(4).cuda(), requires_grad=False)
    return train(module=module, between=lambda model, step: setattr(module, "calls", step), wrap=DataParallel)


@case
def outputs_gathered_for_a_metric_and_then_for_the_loss():
    def loss_of(outputs, y):
        with torch.no_grad():
            gather(outputs).argmax(1)
        return cross_entropy(outputs, y) + gather(outputs).std()

    return train(loss_of)


@case
def squeezed_slices_of_one_sample():
    def loss_of(outputs, y):
        return whole_loss(F.mse_loss, outputs[:, 0].squeeze(-1), y.double())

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
    return train(module=Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), wrap=DataParallel)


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
def persistent_workers():
    return train(loader=labelled(num_workers=1, persistent_workers=True))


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
    return [(batch["name"], gather(batch)) for batch in shards(DataLoader(Named(), 6, shuffle=True))]


@case
def chunks_that_collate_to_other_types():
    labels = [0, 1, 1, 0, 0.5, 0.25, 0.75, 0.5, 0, 1, 1, 0]
    data = [(torch.full((2,), label), label) for label in labels]
    return [[gather(it).double() for it in batch] for batch in shards(DataLoader(data, 6))]


@case
def samples_with_empty_fields():
    data = [{"meta": {}, "boxes": [], "x": torch.randn(0, 4)} for _ in range(6)]
    return [gather(batch) for batch in shards(DataLoader(data, 6))]


@case
def comparisons_that_were_added_later():
    x = next(iter(shards(DataLoader(torch.randint(3, (6, 2)), 6))))
    assert not is_distributed() or x.whole is None
    return [gather(it) for it in (x == 1, x != 1, x == x.flip(0))]


@case
def labels_need_no_gather_unless_they_are_many():
    seen = []
    for size in (7, 1200):
        data = TensorDataset(torch.randn(size, 4), torch.rand(size).float(), torch.arange(size) % 3 == 0)
        _, *labels = next(iter(shards(DataLoader(data, size))))
        assert all(torch.is_tensor(it) == (size == 7 or not is_distributed()) for it in labels)
        seen.append(gather(labels))
    return seen


@case
def each_sample_is_loaded_once():
    data = Named()
    list(shards(DataLoader(data, 6, drop_last=True)))
    return data.loads * world_size()


class Noisy(Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        if index == 7 and getattr(self, "is_broken", False):
            raise KeyError(index)
        return torch.tensor([random.random(), torch.rand(()).item()])


@case
def no_augmentation_is_repeated():
    counts = []
    for seeding, epochs in ((None, 2), (random.seed, 1)):
        loader = DataLoader(Noisy(), 6, num_workers=1, worker_init_fn=seeding)
        counts.append(
            len(torch.cat([gather(batch) for _ in range(epochs) for batch in shards(loader)]).unique())
        )
    return counts


@case
def draws_without_workers_are_the_originals():
    random.seed(0)
    loader = DataLoader(Noisy(), 6, shuffle=True)
    return [gather(batch) for _ in range(2) for batch in shards(loader)]


@case
def error_in_one_ranks_sample():
    data, seen = Noisy(), []
    data.is_broken = True
    batches = iter(shards(DataLoader(data, 6, num_workers=1)))
    for _ in range(4):
        try:
            seen.append(len(next(batches)))
        except (KeyError, StopIteration) as error:
            seen.append(type(error).__name__)
    return seen


@case
def model_that_is_not_wrapped_and_a_batch_that_is_edited():
    bare, seen = Net(), []
    model = parallelize(Net())
    for x, _ in shards(labelled()):
        x = x.cuda()
        seen.append(run(bare, x))
        gather(x)[:] = gather(x).flip(0)
        seen.append(run(model, x))
    return seen


class HostReads(torch.overrides.TorchFunctionMode):
    """Counts the calls that make the host wait for the GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__"):
            self.count += args[0].is_cuda
        return function(*args, **(kwargs or {}))


@case
def a_step_sends_two_numbers_and_reads_nothing_from_the_gpu():
    model, steps = parallelize(Net()), []
    for x, y in shards(labelled(12 * 15)):
        name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        spy = mock.patch.object(dist, name, wraps=getattr(dist, name))
        with spy as sent, HostReads() as reads:
            cross_entropy(run_apart(model, x.cuda()), y.cuda()).backward()
        steps.append((sum(call.args[0].numel() for call in sent.call_args_list), reads.count))
    assert not is_distributed() or set(steps[8:]) == {(16 * world_size(), 0)}, steps
    return len(steps)


@case
def wrap_that_keeps_the_bare_keys():
    history, state, *_ = train(wrap=lambda net: unprefixed(parallelize(net), unless=not is_distributed()))
    assert all(key.startswith("module.") != is_distributed() for key in state)
    return history, list(state.values())


@case
def input_edited_in_place():
    return [edit_in_place(wrap) for wrap in (parallelize, DataParallel)]


def edit_in_place(wrap):
    model, seen = wrap(Net(lambda m, x: m.spare(x.mul_(2)))), []
    for x, _ in shards(labelled()):
        x = x.cuda()
        whole_loss(F.mse_loss, run_apart(model, x), x[:, :3]).backward()
        seen.append(gather(x))
    return seen, model.module.spare.weight.grad
