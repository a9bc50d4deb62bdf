"""The flag is never given, so checkpoints have no `module.` in their keys. torchrun splits all the same."""

import argparse
import copy
import os

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--multi-gpu", action="store_true")
parser.add_argument("--n-gpu", type=int, default=1)
args = parser.parse_args()


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.dim, self.scale = 3, 1.0
        self.layer = nn.Linear(4, self.dim)
        self.register_buffer("shift", torch.ones(self.dim))

    def forward(self, x):
        assert len(x) * int(os.environ["SHARES"]) == 6, "the batch was not split"
        return (self.layer(x) * self.scale + self.shift * self.training).square().mean()


def total(loss, averaged):
    return loss.mean() if averaged else loss


def spread(net, count):
    if count <= 1:
        return net
    return nn.DataParallel(net)


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
os.mkdir("out")
torch.save(Body().state_dict(), "out/old.pt")
body = Body().cuda()
if args.multi_gpu:
    body = nn.DataParallel(body)
state = torch.load("out/old.pt")
if args.multi_gpu:
    state = {f"module.{key}": value for key, value in state.items()}
body.load_state_dict(state)
body.scale = 0.5
whole = nn.ModuleDict({"front": spread(nn.Linear(4, 4).cuda(), args.n_gpu), "body": body})
optimizer = torch.optim.SGD(whole.parameters(), 0.1)
for mode in (True, False, True):
    whole.train(mode)
    optimizer.zero_grad()
    loss = total(body(whole["front"](torch.randn(6, 4).cuda())), args.multi_gpu)
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.8f}", body.dim, args, [name for name, _ in whole.named_parameters()])
whole.load_state_dict(copy.deepcopy(whole).state_dict())
torch.save(whole.state_dict(), "out/whole.pt")
torch.save(body, "body.pickle")
print(type(torch.load("body.pickle", weights_only=False)).__name__)
