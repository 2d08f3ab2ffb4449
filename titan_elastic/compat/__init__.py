"""Uses of private names of torch, Monarch and Linux, each with its reason and a direct test.

A library for every process.
"""
