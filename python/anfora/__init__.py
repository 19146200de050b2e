"""Anfora compiles a whole training step into fused native kernels."""

from anfora._native import Error, __version__

__all__ = ["Error", "__version__"]
