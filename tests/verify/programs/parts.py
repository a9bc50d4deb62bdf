import torch
from torch import nn
from torch.nn import functional as F

torch.set_default_dtype(torch.float32)
BATCH, EPOCHS, TRAIN_SIZE, VAL_SIZE = 8, 2, 24, 12


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.inputs = torch.randn(size, 6, generator=generator)
        self.labels = torch.randint(3, (size,), generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def datasets():
    return Samples(TRAIN_SIZE), Samples(VAL_SIZE)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def criterion(outputs, labels):
    return F.cross_entropy(outputs, labels)
