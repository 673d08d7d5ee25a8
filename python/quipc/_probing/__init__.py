"""Trials on a language model, of what neither its class nor its configuration tells."""
