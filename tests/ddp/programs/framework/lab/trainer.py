import copy

import torch
from board import SummaryWriter

from . import nets
from .settings import DEVICE


class Trainer:
    def __init__(self, name, folder):
        self.folder, self.board = folder, SummaryWriter(f"{folder}/board")
        self.model = nets.create(name).to(DEVICE)
        if torch.cuda.device_count() > 1:
            self.model = torch.nn.DataParallel(self.model)
        self.average = copy.deepcopy(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def fit(self):
        data = torch.utils.data.TensorDataset(torch.randn(20, 3), torch.randint(2, (20,)))
        for inputs, labels in torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=1):
            loss = torch.nn.functional.cross_entropy(self.model(inputs.to(DEVICE)), labels.to(DEVICE))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            with torch.no_grad():
                for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=False):
                    mean.lerp_(weight, 0.5)
            self.board.add_scalar("loss", loss.item())
        print(f"{self.average.eval()(data.tensors[0].to(DEVICE)).sum().item():.8f}")
        inner = self.model.module if isinstance(self.model, torch.nn.DataParallel) else self.model
        inner.export(f"{self.folder}/model.pt")
