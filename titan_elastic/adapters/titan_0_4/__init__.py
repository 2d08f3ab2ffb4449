"""Adapts TorchTitan 0.4: loads its recipes, extends its trainer and saves its checkpoints."""
