"""Stands for a package of datasets and pretrained models."""

import os

import torch


def fetch(root, download=False):
    if download and not os.path.exists(root):
        os.makedirs(root)
        torch.save(torch.arange(48.0).view(12, 4) / 48, f"{root}/data.pt")
    return torch.load(f"{root}/data.pt")[torch.randperm(12)]
