"""Private. Pure decisions: no torch, clock or I/O. Promises are numbered in docs/guarantees.md."""
