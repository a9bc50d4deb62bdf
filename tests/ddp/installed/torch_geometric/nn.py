"""A stand-in that divides a list of graphs unevenly, and hands each replica an object that is no tensor."""

from types import SimpleNamespace

import torch


class DataParallel(torch.nn.DataParallel):
    def forward(self, graphs):
        assert next(self.parameters()).device == torch.device("cuda", self.device_ids[0])
        parts = zip((graphs[:1], graphs[1:]), self.device_ids, strict=True)
        inputs = [SimpleNamespace(x=torch.cat(part).to(f"cuda:{gpu}")) for part, gpu in parts]
        replicas = self.replicate(self.module, self.device_ids)
        return self.gather(self.parallel_apply(replicas, inputs, None), self.output_device)
