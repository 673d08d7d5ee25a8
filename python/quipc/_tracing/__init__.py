"""Turns a model, a loss and an example batch into the graphs that the compiler reads."""
