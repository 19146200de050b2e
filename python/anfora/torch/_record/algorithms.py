"""How the settings of each of PyTorch's optimizers translate to Anfora's."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from anfora._native import Error
from anfora.torch._ftrl import FTRL

Group = dict[str, Any]


@dataclass(frozen=True)
class Algorithm:
    name: str
    # The settings of which the program depends on whether they are zero.
    switches: tuple[str, ...]
    # The numbers for a group's next update, given how many its weights have had.
    hyper: Callable[[Group, float], dict[str, float]]
    # Whether the optimizer's state has a count, `step`.
    counts: bool = True
    # The settings that hold the first values of slots. The others start at zero.
    initial: Mapping[str, str] = field(default_factory=dict)

    def switched_on(self, group: Group) -> tuple[str, ...]:
        on = [name for name in self.switches if group.get(name)]
        if "weight_decay" in on and group.get("decoupled_weight_decay"):
            on.remove("weight_decay")
        return tuple(on)


def _sgd(group: Group, updates: float) -> dict[str, float]:
    return {
        "lr": group["lr"],
        "weight_decay": group["weight_decay"],
        "momentum": group["momentum"],
        # The first gradient fills the momentum buffer whole.
        "dampening": group["dampening"] if updates and group["momentum"] else 0.0,
    }


def _adam(group: Group, updates: float) -> dict[str, float]:
    beta1, beta2 = group["betas"]
    decay = "decoupled_decay" if group["decoupled_weight_decay"] else "weight_decay"
    return {
        "lr": group["lr"],
        decay: group["weight_decay"],
        "beta1": beta1,
        "beta2": beta2,
        "eps": group["eps"],
        "step": updates + 1,
    }


def _rmsprop(group: Group, _: float) -> dict[str, float]:
    return {name: group[name] for name in ("lr", "weight_decay", "momentum", "eps")} | {"rho": group["alpha"]}


def _adagrad(group: Group, updates: float) -> dict[str, float]:
    lr = group["lr"] / (1 + updates * group["lr_decay"])
    return {"lr": lr, "weight_decay": group["weight_decay"], "eps": group["eps"]}


def _ftrl(group: Group, _: float) -> dict[str, float]:
    if not group["lr"] > 0:
        raise Error(f"FTRL divides by its learning rate, which is {group['lr']}")
    return {name: group[name] for name in ("lr", "weight_decay", "l1", "l2", "lr_power")}


_COMMON = ("weight_decay", "maximize")
ALGORITHMS: dict[type[Optimizer], Algorithm] = {
    torch.optim.SGD: Algorithm("sgd", (*_COMMON, "momentum", "dampening", "nesterov"), _sgd, counts=False),
    torch.optim.Adam: Algorithm("adam", (*_COMMON, "amsgrad"), _adam),
    torch.optim.RMSprop: Algorithm("rmsprop", (*_COMMON, "momentum", "centered"), _rmsprop),
    torch.optim.Adagrad: Algorithm(
        "adagrad", _COMMON, _adagrad, initial={"sum": "initial_accumulator_value"}
    ),
    FTRL: Algorithm("ftrl", ("weight_decay",), _ftrl, counts=False, initial={"accum": "initial_accum"}),
}


def algorithm_of(optimizer: Optimizer) -> Algorithm | None:
    """A subclass passes for its base as long as it has not changed `step`, as AdamW has not."""
    for kind, algorithm in ALGORITHMS.items():
        if isinstance(optimizer, kind) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step):
            return algorithm
    return None
