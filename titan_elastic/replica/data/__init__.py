"""Reads the slots' data streams. `protocol/supply.py` says how replicas share that work.

`streams.py` has all streams of one rank, and `stream.py` one of them. A stream reads through a
process of its own (`reader.py`), or else in the trainer. Both use the loader through `loading.py`.
"""
