import os
import shutil

import torch
from parts import BATCH, EPOCHS, Net, criterion, datasets
from torch.utils.data import DataLoader

torch.manual_seed(0)
shutil.rmtree("checkpoints", ignore_errors=True)
os.mkdir("checkpoints")
train_set, val_set = datasets()
train_loader = DataLoader(train_set, BATCH, shuffle=True)
val_loader = DataLoader(val_set, BATCH)

net = Net().cuda()
model = torch.nn.DataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

for epoch in range(EPOCHS):
    model.train()
    for inputs, labels in train_loader:
        inputs, labels = inputs.cuda(), labels.cuda()
        optimizer.zero_grad()
        loss = criterion(model(inputs), labels)
        loss.backward()
        optimizer.step()
    scheduler.step()

    model.eval()
    total = torch.zeros(2).cuda()
    with torch.no_grad():
        for inputs, labels in val_loader:
            total[0] += criterion(model(inputs.cuda()), labels.cuda()) * len(labels)
            total[1] += len(labels)
    line = f"epoch {epoch} val loss {total[0] / total[1]:.4f}"
    print(line)
    with open("log.txt", "a") as log:
        print(line, file=log)
    torch.save(model.state_dict(), "checkpoints/last.pt")
