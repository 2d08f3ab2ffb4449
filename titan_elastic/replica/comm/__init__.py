"""Moves gradients, state and decisions between ranks, within a replica and across replicas."""
