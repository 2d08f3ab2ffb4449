"""Saves, verifies and loads checkpoints through TorchTitan's checkpoint manager."""
