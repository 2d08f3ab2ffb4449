"""Private. The readers of the event log. None imports torch."""
