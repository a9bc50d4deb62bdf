from torch.nn import functional as F


class WeightPenalty:
    """The L1 norm of the weights of a model's own layers."""

    def __init__(self, scale):
        self.scale = scale

    def collect(self, module):
        for child in module.children():
            if hasattr(child, "weight"):
                self.total += self.scale * child.weight.abs().sum()
                self.collect(child)

    def __call__(self, model):
        self.total = 0.0
        self.collect(model)
        return self.total


class Trainer:
    def __init__(self, model, scale=0.1):
        self.model = model
        self.penalty = WeightPenalty(scale)

    def step(self, inputs, targets):
        penalty = self.penalty(self.model)
        loss = F.mse_loss(self.model(inputs), targets) + penalty
        loss.backward()
        return {"loss": loss.data[0], "penalty": penalty.data[0]}
