"""Knows a model's tensors: their names, aliases and hooks, and when they were touched."""
