"""A checkpoint from a wrapper that is loaded into the bare model."""

import io

import torch
from classifier import Classifier, build


def case_checkpoint(parallel, x):
    file = io.BytesIO()
    torch.save({"weights": build(parallel).state_dict()}, file)
    file.seek(0)
    checkpoint, model = torch.load(file), Classifier().cuda()
    model.load_state_dict(checkpoint["weights"])
    return model(x)
