"""Compiles PyTorch code: whole training steps, or modules inside a loop of one's own."""

from anfora.torch._backend import backend
from anfora.torch._compiled import Compiled
from anfora.torch._entry import compile, explain
from anfora.torch._ftrl import FTRL
from anfora.torch._run.cache import PerformanceWarning
from anfora.torch._training import EvalStep, TrainStep, eval_step, train_step

__all__ = [
    "FTRL", "Compiled", "EvalStep", "PerformanceWarning", "TrainStep", "backend", "compile", "eval_step",
    "explain", "train_step",
]  # fmt: skip
