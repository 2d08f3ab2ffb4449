"""What to do about hangs, failures and bad hosts, as pure functions with no clock or I/O.

A library for `controller` and `agent`.
"""
