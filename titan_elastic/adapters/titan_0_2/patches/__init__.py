"""Workarounds for TorchTitan 0.2.2, each with its reason."""
