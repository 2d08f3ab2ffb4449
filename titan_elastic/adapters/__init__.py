"""Connects training frameworks to `replica`. No other package imports torchtitan."""
