"""Private. The controller and the host agent, on Monarch. Nothing here imports torch."""
