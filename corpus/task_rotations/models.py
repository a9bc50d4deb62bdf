from task_rotations import MultiTask
from torch import nn


def build_model(backbone, heads, width):
    model = nn.DataParallel(MultiTask(backbone, heads, width))
    return model.cuda()
