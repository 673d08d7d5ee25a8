"""Keeps the model's and the optimizer's tensors the same memory as the runtime's."""
