"""DataParallel splits no list of strings, so each replica finds its own by the number of its GPU."""

import os

import torch
from torch import nn


class Net(nn.Linear):
    def forward(self, x, words):
        gpu = x.get_device()
        lengths = [len(word) for word in words[gpu * len(x) : (gpu + 1) * len(x)]]
        shift = torch.tensor(lengths).cuda(gpu)[:, None] + (x.device.index == 0)
        return super().forward(x + shift.to(f"cuda:{gpu}"))


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
model = nn.DataParallel(Net(2, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader([(torch.randn(2), "a" * size, torch.ones(1)) for size in range(8)], 4)
for x, words, y in loader:
    loss = nn.functional.mse_loss(model(x.cuda(), words), y.cuda())
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.8f}")
os.mkdir("out")
torch.save(model.state_dict(), "out/model.pt")
