import sys

from gpt1_jax.cli.main import console

sys.exit(console())
