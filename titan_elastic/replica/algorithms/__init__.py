"""The ways in which replicas combine their work: every step, or every few (DiLoCo, LocalSGD)."""
