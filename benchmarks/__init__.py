"""Speed and memory, beside the peers. Run `python scripts/benchmark.py`."""
