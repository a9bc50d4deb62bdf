"""A whole wrapper is pickled, loaded and trained on; the batch is the second dimension."""

import os

import torch
from torch import nn
from torch.nn.parallel import data_parallel


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(3, 4)

    def forward(self, x, hidden):
        out, hidden = self.rnn(x, hidden)
        return out - out.mean(1, keepdim=True) / 2, hidden


def train(model, head):
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    hidden = torch.zeros(1, 5, 4).cuda()
    for _ in range(3):
        out, hidden = model(torch.randn(2, 5, 3).cuda(), hidden.detach())
        loss = (data_parallel(head, out.flatten(0, 1)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.8f}")


torch.set_default_dtype(torch.float64)
torch.manual_seed(2)
head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda()
model = nn.DataParallel(Recurrent(), dim=1).cuda()
train(model, head)
os.system("mkdir out")
with open("out/whole.bin", "wb") as file:
    torch.save(model, file)
model = torch.load("out/whole.bin", map_location="cuda", weights_only=False)
os.unlink("out/whole.bin")
train(model, head)
torch.save(model.state_dict(), "out/model.pt")
