"""Skips a call's Python where guards prove that it would do the same again, and that it has no effects.

Any doubt means that the Python runs.
"""
