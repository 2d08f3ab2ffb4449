"""What the adapters for TorchTitan's versions have in common. `job.py` lists what differs."""
