"""Private. The release's number. A checkout on PYTHONPATH has no package metadata to ask."""

__version__ = "0.1.0"
