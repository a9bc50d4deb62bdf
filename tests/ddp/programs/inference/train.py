"""No training: predictions are written for each batch, under a wrap that needs a GPU."""

import os

import numpy as np
import torch


class Centre(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


torch.set_default_dtype(torch.float64)
torch.manual_seed(6)
use_cuda = torch.cuda.is_available()
model, criterion = torch.nn.Sequential(torch.nn.Linear(3, 2), Centre()), torch.nn.MSELoss()
if use_cuda:
    model = torch.nn.DataParallel(model).cuda()
    criterion = criterion.cuda()
os.makedirs("out", exist_ok=True)
with torch.inference_mode():
    for index, batch in enumerate(torch.randn(9, 3).split(4)):
        out = model(batch).cpu()
        np.savetxt(f"out/{index}.txt", out.numpy(), fmt="%.8f")
        print(f"{criterion(out, batch[:, :2]).item():.8f}")
torch.save(model.module.state_dict() if use_cuda else model.state_dict(), "out/model.pt")
