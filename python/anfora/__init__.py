"""Anfora compiles a whole training step into fused native kernels."""

from anfora import optim
from anfora._model import Model, Port, load, verify_rules
from anfora._native import Error, __version__
from anfora._trainer import Trainer

__all__ = ["Error", "Model", "Port", "Trainer", "__version__", "load", "optim", "verify_rules"]
