"""A job as it can be known without torch: its config text, run folder, event log and checkpoints.

A library for every process, and for `report`.
"""
