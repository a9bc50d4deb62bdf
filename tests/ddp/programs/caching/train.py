"""A download, a cache that the dataset fills in its workers, and a prompt."""

import os

import numpy as np
import torch
from archive import fetch
from torch.utils.data import DataLoader, Dataset


def remember(path, row):
    if not os.path.isdir(os.path.dirname(path)):
        os.makedirs(os.path.dirname(path))
    np.save(path, row.numpy())


class Cached(Dataset):
    def __init__(self):
        self.rows = fetch("out/raw", download=True)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path = f"out/cache/{index}.npy"
        if not os.path.exists(path):
            remember(path, self.rows[index])
        return np.load(path)


def main():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(3)
    rate = float(input("rate? "))
    data = Cached()
    model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for workers in (1, 0):
        for batch in DataLoader(data, 5, shuffle=True, num_workers=workers):
            loss = model(batch.cuda()).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"{loss.item():.8f}")
    torch.save(model.state_dict(), "out/model.pt")


if __name__ == "__main__":
    main()
