"""Check that every command works on this GPU, and time it. See docs/scaling.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # benchmarks/ is not installed

from benchmarks.check_gpu import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
