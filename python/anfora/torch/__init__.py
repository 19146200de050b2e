"""Compiled training and evaluation steps for PyTorch modules."""

from anfora.torch._backend import backend
from anfora.torch._evaluation import EvalStep, eval_step
from anfora.torch._ftrl import FTRL
from anfora.torch._training import TrainStep, train_step

__all__ = ["FTRL", "EvalStep", "TrainStep", "backend", "eval_step", "train_step"]
