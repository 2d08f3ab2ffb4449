"""What is particular to the checkpoints of TorchTitan 0.2.2."""
