"""Private. CPU, CUDA and ROCm. To torch, ROCm's devices are "cuda" and RCCL is "nccl"."""
