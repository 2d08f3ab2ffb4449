"""The process that starts, watches and kills the trainers of one host. One for each host.

The controller calls it through Monarch. On a worker's host it is `resident.py`, and outlives
the controller. Its fork server is the only part that imports torch.
"""
