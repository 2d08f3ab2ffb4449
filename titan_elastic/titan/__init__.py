"""Private. The adapter to TorchTitan 0.2.2, and the only package that imports it."""
