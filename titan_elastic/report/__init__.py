"""Turns the event log into console lines, `status`, Prometheus metrics and the HTML report.

A library for `controller` and the command line. It never imports torch.
"""
