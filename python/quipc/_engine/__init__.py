"""Runs the native compiler and calls the native runtime. It does not import PyTorch."""
