"""Runs a tape on real tensors: as compiled programs, or else in PyTorch.

All of it is called with no recording active.
"""
