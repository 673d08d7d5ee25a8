"""Traces the step of an optimizer into a rule for each parameter, and has AdamW with 8-bit moments."""
