"""Follows the Python state that a loss reads and writes.

docs/state.md has the rules, and docs/internals/python.md the method.
"""
