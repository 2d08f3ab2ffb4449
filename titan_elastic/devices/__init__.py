"""Finds this host's CPU, CUDA or ROCm devices and checks their health.

A library for `agent`, `doctor` and the trainers. To torch, a ROCm device is "cuda" and RCCL is
"nccl".
"""
