import sys

from gpt1_jax.cli.main import main

sys.exit(main())
