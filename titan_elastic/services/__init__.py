"""The processes that a job needs once: the lighthouse and the metrics writer."""
