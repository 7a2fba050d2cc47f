"""The same as `gpt1 train`."""

import sys

from gpt1_jax.cli.main import main

sys.exit(main(["train", *sys.argv[1:]]))
