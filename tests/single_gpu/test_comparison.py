"""The training comparison of a script for one GPU, with dropout, noise, BatchNorm and a loss in the model."""

from functools import partial

from migrate_ddp.verify import checks
from migrate_ddp.verify.training import reference
from migrate_ddp.verify.training.runs import Request
from tests.app.helpers import commit, reasons, report_of

SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 3))

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.body(x + torch.randn_like(x)), y, ignore_index=0)


model, data = Net().cuda(), TensorDataset(torch.randn(20, 4), torch.arange(20) % 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in DataLoader(data, 7, sampler=RandomSampler(data, True, 10**10)):
    optimizer.zero_grad()
    model(x.cuda(), y.cuda()).backward()
    optimizer.step()
"""


def test_it_matches_the_original_on_one_gpu(tmp_path, monkeypatch):
    # Each run costs seconds, so the first pair is steered as a second one would be.
    monkeypatch.setattr(reference, "Request", partial(Request, pinned=True, same_draws=True))
    monkeypatch.setattr(checks, "verify_by_starting", lambda *_: (None, (), {}))
    project = commit(
        tmp_path, {"train.py": SCRIPT, "pyproject.toml": "[tool.migrate-ddp]\nsingle-gpu = true"}
    )
    status, report = report_of("migrate", project, "--run", "train.py", "--steps", "3")
    training = report["verification"]["training"]
    assert (status, report["verdict"]) == (0, "passed"), reasons(report)
    assert training["reference"] == "the original on one virtual GPU" and len(training["steps"]) == 3
    assert "dropout masks" in " ".join(training["held_fixed"])
    assert report["training_scripts"] == ["train.py"]
