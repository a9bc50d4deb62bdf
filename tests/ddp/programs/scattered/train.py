"""A subclass that splits lists itself, and DataParallel spelled out in its four steps."""

import os

import torch
from torch import nn
from torch.nn import parallel


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, samples):
        return {"loss": sum(self.layer(sample).square().mean() for sample in samples)}


class Lists(nn.DataParallel):
    def __init__(self, module):
        nn.DataParallel.__init__(self, module)

    def scatter(self, inputs, kwargs, device_ids):
        shares = [inputs[0][index :: len(device_ids)] for index in range(len(device_ids))]
        moved = [
            ([sample.to(f"cuda:{gpu}") for sample in share],)
            for share, gpu in zip(shares, device_ids, strict=False)
        ]
        return moved, [kwargs] * len(device_ids)

    def gather(self, outputs, output_device):
        return torch.stack([output["loss"].to(output_device) for output in outputs])


def by_hand(module, batch):
    gpus = list(range(torch.cuda.device_count()))
    chunks = parallel.scatter(batch, gpus)
    outputs = parallel.parallel_apply(parallel.replicate(module, gpus)[: len(chunks)], chunks)
    return parallel.gather(outputs, gpus[0])


torch.set_default_dtype(torch.float64)
torch.manual_seed(5)
model, other = Lists(WithLoss().cuda()), nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).cuda()
optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], lr=0.05)
for _ in range(3):
    losses = model([torch.randn(length, 3) for length in (2, 5, 3)])
    loss = losses.mean() + by_hand(other, torch.randn(6, 3).cuda())[0].sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print([f"{value:.8f}" for value in (*losses.tolist(), loss.item())])
os.mkdir("out")
torch.save({"model": model.state_dict(), "other": other.state_dict()}, "out/model.pt")
