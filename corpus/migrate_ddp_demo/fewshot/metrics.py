from torch.nn import functional as F


def mean_error(predictions, targets):
    error = F.l1_loss(predictions, targets)
    return error.data[0]
