import os
import shutil
import time

import torch
import torch.distributed as dist
from parts import BATCH, EPOCHS, Net, criterion, datasets
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0 + rank)
if rank == 0:
    shutil.rmtree("checkpoints", ignore_errors=True)
    os.mkdir("checkpoints")
train_set, val_set = datasets()
sampler = DistributedSampler(train_set)
train_loader = DataLoader(train_set, BATCH // world, sampler=sampler)
val_loader = DataLoader(val_set, BATCH // world, sampler=DistributedSampler(val_set, shuffle=False))

net = Net().cuda()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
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
    dist.all_reduce(total)
    line = f"epoch {epoch} val loss {total[0] / total[1]:.4f}"
    if rank == 0:
        print(line)
    if rank == 0:
        with open("log.txt", "a") as log:
            print(line, file=log)
    if rank == 0:
        torch.save(model.state_dict(), "checkpoints/last.pt")
time.sleep(0.25)  # gloo can abort if Python exits while its threads still free tensors
dist.destroy_process_group()
