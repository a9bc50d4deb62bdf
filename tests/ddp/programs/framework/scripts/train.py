"""A script in a subfolder. The model is found by name, and an import makes the run folder."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from lab.settings import FOLDER
from lab.trainer import Trainer

if __name__ == "__main__":
    Trainer("mlp", FOLDER).fit()
