"""Runs real sessions with fakes for their network, disk, clock and model.

Start at `job.py`. `tests/replica/test_model*.py` have the schedules that drive it.
"""
