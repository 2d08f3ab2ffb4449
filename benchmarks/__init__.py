"""Benchmarks against the peers. docs/performance.md has the method and the figures."""

import os

# A lighthouse in this process would log a line for each client in each round.
os.environ.setdefault("RUST_LOG", "warn")
