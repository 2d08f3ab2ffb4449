"""The messages between the processes of a job, and the transports that carry them.

A library for every process.
"""
