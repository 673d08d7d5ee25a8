"""Quantized layers and their checkpoints. See docs/quantized.md."""
