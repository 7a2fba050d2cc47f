"""Train the PyTorch reference from the configs and batches that `gpt1 train` uses."""

import sys

from gpt1_torch.train import main

sys.exit(main(sys.argv[1:]))
