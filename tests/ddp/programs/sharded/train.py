"""A classifier whose loop reads its batch and its outputs for metrics, and evaluates between steps."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


class Images(Dataset):
    def __init__(self, size):
        self.images = torch.randn(size, 2, 4, 4)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return {"image": image, "label": image.argmax(0), "name": f"{index}.png"}


def evaluate(model, images):
    with torch.no_grad():
        return model.eval()(images).abs().mean().item()


def train(model, loader, optimizer):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])).cuda()
    seen = correct = 0
    for step, batch in enumerate(loader):
        model.train()
        images, labels = batch["image"].cuda() / 2, batch["label"].cuda()
        scores = model(images)
        _, predicted = scores.max(1)
        loss = criterion(scores, labels.long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += labels.numel()
        correct += (predicted == labels).sum().item()
        print(f"{loss.item():.8f} of {images.size(0)}, {correct / seen:.6f}", *batch["name"])
        if step == 4:
            print(f"{evaluate(model, images):.8f}")


net = nn.Sequential(nn.Conv2d(2, 5, 3, padding=1), nn.BatchNorm2d(5), nn.Dropout(), nn.Conv2d(5, 2, 1))
net = nn.DataParallel(net.cuda())
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
for size in (45, 43):
    train(net, DataLoader(Images(size), 6, shuffle=True, num_workers=2), optimizer)
os.mkdir("out")
torch.save(net.state_dict(), "out/last.pt")
