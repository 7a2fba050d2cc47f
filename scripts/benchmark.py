"""Time JAX beside PyTorch, transformers and CTranslate2. See docs/benchmarks.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # benchmarks/ is not installed

from benchmarks.main import main

if __name__ == "__main__":  # each contender's process imports this file again
    sys.exit(main(sys.argv[1:]))
