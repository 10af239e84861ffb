"""What `scripts/benchmark.py` runs: each benchmark is a function of its name."""
