"""Mixtures of experts as products whose rows choose their matrices, for tracing and for quantized layers."""
