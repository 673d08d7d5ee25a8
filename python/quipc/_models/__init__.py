"""Loads transformers models, and gives them adapters."""
