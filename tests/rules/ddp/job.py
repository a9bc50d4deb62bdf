"""A script for DistributedDataParallel, with places for a test's lines."""

from textwrap import indent

from tests.helpers import findings

SCRIPT = """
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

@torch.no_grad()
def evaluate(network, batches):
    return sum(network(batch).mean().item() for batch in batches)

def main(data, rank, args):
    net = {net}
    model = DDP(net)
{setup}
    sampler = DistributedSampler(data{sampler})
    loader, whole = DataLoader(data, sampler=sampler), DataLoader(data)
    best, waited = 1e9, 0
    for epoch in range(9):
        for step, batch in enumerate(loader):
            loss = model(batch).mean()
            loss.backward()
{epoch}
"""


def script(setup="", epoch="", sampler="", net="nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))"):
    return SCRIPT.format(setup=indent(setup, " " * 4), epoch=indent(epoch, " " * 8), sampler=sampler, net=net)


def reported(rule, source):
    """The lines that the rule names."""
    found = findings(source.encode(), rule)
    assert not any(finding.fix for finding in found)
    return [source.splitlines()[finding.line - 1].strip() for finding in found]
