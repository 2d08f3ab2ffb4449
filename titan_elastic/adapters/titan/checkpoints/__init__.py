"""Connects TorchTitan's checkpoint manager and config to `replica/checkpoints`."""
