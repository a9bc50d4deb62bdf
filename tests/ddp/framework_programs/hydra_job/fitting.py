"""Only the settings name this file."""

import os

import torch


class Fit:
    def __init__(self, lr):
        self.lr = lr

    def run(self, model):
        loss = model(torch.randn(4, 3).double()).square().mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), self.lr).step()
        os.mkdir("weights")
        torch.save(model.state_dict(), "weights/model.pt")
        return torch.load("weights/model.pt")["module.bias"].item() + loss.item()
