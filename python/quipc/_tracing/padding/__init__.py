"""Pads a batch up to its bucket, where it can prove that this changes nothing."""
