"""Finds the cards, the host's memory and the other ranks."""
