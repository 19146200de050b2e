"""Optimizers for `anfora.Trainer`. RMSProp and FTRL follow MindSpore's formulas, the others PyTorch's.

`weight_decay` adds that multiple of the weight to its gradient, except in AdamW.
"""

from dataclasses import KW_ONLY, asdict, dataclass
from typing import ClassVar

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSProp"]


@dataclass(slots=True)
class Optimizer:
    _name: ClassVar[str]
    lr: float

    def _settings(self) -> dict[str, float]:
        settings = asdict(self)
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = settings.pop("betas")
        return settings


@dataclass(slots=True)
class SGD(Optimizer):
    _name = "sgd"
    lr: float = 0.01
    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False
    weight_decay: float = 0.0


@dataclass(slots=True)
class Momentum(SGD):
    _name = "momentum"
    momentum: float = 0.9


@dataclass(slots=True)
class RMSProp(Optimizer):
    """The mean square starts at 1, and `eps` is added under the root."""

    _name = "rmsprop"
    lr: float = 0.1
    _: KW_ONLY
    rho: float = 0.9
    momentum: float = 0.0
    eps: float = 1e-10
    centered: bool = False
    weight_decay: float = 0.0


@dataclass(slots=True)
class FTRL(Optimizer):
    _name = "ftrl"
    lr: float = 0.001
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5
    initial_accum: float = 0.1
    weight_decay: float = 0.0


@dataclass(slots=True)
class Adam(Optimizer):
    _name = "adam"
    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@dataclass(slots=True, kw_only=True)
class AdamW(Adam):
    """Adam that shrinks each weight by `lr * weight_decay` of itself, apart from the gradient."""

    _name = "adamw"
    weight_decay: float = 0.01


@dataclass(slots=True)
class Adagrad(Optimizer):
    _name = "adagrad"
    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-10
    initial_accum: float = 0.0
    weight_decay: float = 0.0
