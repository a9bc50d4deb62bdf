import torch
from fewshot.model import FewShot
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
signals = torch.randn(16, 10, 8)
values = signals @ (1 + torch.randn(16, 8, 1) / 4)
tasks = TensorDataset(signals[:, :5], values[:, :5], signals[:, 5:], values[:, 5:])
loader = DataLoader(tasks, batch_size=8, shuffle=True)

model = nn.DataParallel(FewShot(8).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(3):
    for batch in loader:
        examples, answers, queries, targets = (part.cuda() for part in batch)
        predictions = model(examples, answers, queries)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(predictions, targets)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.6f}")
torch.save(model.state_dict(), "fewshot.pt")
