"""GPUs chosen by options and by the environment, and wraps that those options switch on."""

import argparse
import os

os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--gpu", type=int, default=0)
parser.add_argument("--multi-gpu", action="store_true")
parser.add_argument("--n-gpu", type=int, default=1)
parser.add_argument("--metrics-device", default="cuda:1")
args = parser.parse_args()


def spread(net, count):
    if count <= 1:
        return net
    return nn.DataParallel(net, device_ids=list(range(count)))


def main():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    torch.cuda.set_device(args.gpu)
    device = torch.device(f"cuda:{args.gpu}")
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    head = spread(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda(args.gpu), args.n_gpu)
    if args.multi_gpu:
        body = nn.DataParallel(body)
    batch = 3 * torch.cuda.device_count()
    rate = 0.01 * len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=rate)
    total = torch.zeros((), device=args.metrics_device)
    for _ in range(3):
        loss = (head(body(torch.randn(batch, 4).to(device))) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach().to("cuda:1")
    print(batch, rate, f"{total.item():.8f}")
    os.mkdir("out")
    torch.save((body.module if args.multi_gpu else body).state_dict(), "out/body.pt")
    torch.save((head.module if type(head) is nn.DataParallel else head).state_dict(), "out/head.pt")
    torch.save(total, "out/total.pt")
    print(f"{torch.load('out/total.pt', map_location='cuda:1').item():.8f}")


if __name__ == "__main__":
    main()
