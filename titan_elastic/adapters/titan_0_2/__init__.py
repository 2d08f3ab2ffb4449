"""Adapts TorchTitan 0.2.2: reads its config, extends its trainer and saves its checkpoints."""
