"""Computes a step in eager PyTorch, and judges the compiled one against that."""
