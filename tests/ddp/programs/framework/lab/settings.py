import os

import torch

torch.set_default_dtype(torch.float64)
torch.manual_seed(1)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FOLDER = "out"
os.mkdir(FOLDER)
print("writing to", FOLDER)
