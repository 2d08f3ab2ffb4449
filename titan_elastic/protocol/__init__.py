"""What replicas agree on, as pure functions with no torch, clock or I/O.

A library for `replica`. The promises that it keeps are numbered in docs/guarantees.md.
"""
