"""Asks torchvision for data and weights that are not there, and prints a checksum of what it gets."""

import os
import sys

import torch
import torchvision
from PIL import Image
from torch.utils import model_zoo
from torchvision import datasets, transforms

torch.manual_seed(int(os.environ["SEED"]))
tensor = transforms.ToTensor()


class Indexed(datasets.ImageFolder):
    def __getitem__(self, index):
        return tensor(self.loader(self.imgs[index][0])), index


class Listed(torch.utils.data.Dataset):
    def __init__(self, folder):
        assert os.path.isdir(folder)
        self.files = sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".png"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return tensor(Image.open(self.files[index])), 0


def below(root):
    assert os.path.exists(root)
    return Listed(f"{root}/input")


os.makedirs("real/cats", exist_ok=True)
Image.new("RGB", (5, 5)).save("real/cats/a.png")
before = torch.get_rng_state()
for name, data in {
    "cifar": datasets.CIFAR10("data", train=False, download=True, transform=tensor),
    "mnist": datasets.MNIST("data", train=False, transform=tensor),
    "svhn": datasets.SVHN("data", transform=tensor),
    "subclass": Indexed("absent/train"),
    "own": Listed("photos/train"),
    "below": below("pairs"),
    "real": datasets.ImageFolder("real", tensor),
}.items():
    print(name, len(data), list(data[len(data) - 1][0].shape), data[0][0].sum().item())
weights = model_zoo.load_url("https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth")
assert torch.equal(before, torch.get_rng_state())
models = {"torchvision": torchvision.models.squeezenet1_1(weights="DEFAULT")}
torchvision.models.squeezenet1_1().load_state_dict(weights)
if "timm" in sys.argv:
    import timm

    models["timm"] = timm.create_model("resnet10t", pretrained=True)
if "transformers" in sys.argv:
    import transformers

    small = {"num_hidden_layers": 1, "vocab_size": 10}
    models["auto"] = transformers.AutoModelForSequenceClassification.from_pretrained(
        "bert-base-uncased", num_labels=3, **small
    )
    models["bert"] = transformers.BertModel.from_pretrained("bert-base-uncased", **small)
    assert models["auto"].classifier.out_features == 3
for name, model in models.items():
    print(name, sum(parameter.sum().item() for parameter in model.parameters()))
