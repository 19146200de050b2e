"""Which of PyTorch's optimizers are entries in the compiler's table, and what they call its settings."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from anfora._native import OPTIMIZERS, Error
from anfora.torch._ftrl import FTRL

Group = dict[str, Any]

_SETTINGS = {title.lower(): settings for title, _, settings in OPTIMIZERS}
_HYPERPARAMETERS = {
    name: [setting for setting, _, is_switch, _ in settings if not is_switch]
    for name, settings in _SETTINGS.items()
}


@dataclass(frozen=True)
class Algorithm:
    name: str
    # The entry that it is with `decoupled_weight_decay`.
    decoupled: str = ""
    # PyTorch's name for each setting that it calls otherwise.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # The settings that its groups lack.
    fixed: Mapping[str, float] = field(default_factory=dict)
    # Whether the optimizer's state has a count, `step`.
    counts: bool = True
    divides_by_lr: bool = False

    def _name_of(self, group: Group) -> str:
        return self.decoupled if self.decoupled and group.get("decoupled_weight_decay") else self.name

    def _in_our_names(self, group: Group) -> Group:
        found = {**group, **self.fixed}
        for ours, theirs in self.renamed.items():
            found[ours] = group[theirs]
        if "betas" in group:
            found["beta1"], found["beta2"] = group["betas"]
        return found

    def settings(self, group: Group) -> tuple[str, list[tuple[str, float]]]:
        name, found = self._name_of(group), self._in_our_names(group)
        return name, [(setting, float(found.get(setting) or 0)) for setting, *_ in _SETTINGS[name]]

    @property
    def shaping_keys(self) -> set[str]:
        """The keys of a group on which its `form` and `momentum_in_gradients` depend."""
        names = (name for name, *_, shapes_step in _SETTINGS[self.name] if shapes_step)
        return {
            "decoupled_weight_decay",
            "foreach",
            "fused",
            *(self.renamed.get(name, name) for name in names),
        }

    def form(self, group: Group) -> tuple[str, ...]:
        """All that the compiled update depends on: the entry's name, and the terms and switches in use."""
        name, found = self._name_of(group), self._in_our_names(group)
        return name, *(setting for setting, *_, shapes in _SETTINGS[name] if shapes and found.get(setting))

    def momentum_in_gradients(self, group: Group) -> int | None:
        """If PyTorch would leave Nesterov's step in `p.grad`, which hyperparameter is the momentum."""
        if not group.get("nesterov") or group["weight_decay"] or group["maximize"]:
            return None
        by_default = not group.get("fused") and not any(p.is_cpu for p in group["params"])
        is_foreach = by_default if group.get("foreach") is None else group["foreach"]
        return _HYPERPARAMETERS[self.name].index("momentum") if is_foreach else None

    def hyperparameters(self, group: Group, updates: float) -> list[float]:
        """Those of a group's next update, given how many it has had, and then that update's number."""
        if self.divides_by_lr and not group["lr"] > 0:
            raise Error(f"{self.name.upper()} divides by its learning rate, which is {group['lr']}")
        found = self._in_our_names(group)
        return [*map(float, map(found.__getitem__, _HYPERPARAMETERS[self._name_of(group)])), updates + 1.0]


ALGORITHMS: dict[type[Optimizer], Algorithm] = {
    torch.optim.SGD: Algorithm("sgd", counts=False),
    torch.optim.Adam: Algorithm("adam", decoupled="adamw"),
    torch.optim.RMSprop: Algorithm("rmsprop", renamed={"rho": "alpha"}, fixed={"pytorch": True}),
    torch.optim.Adagrad: Algorithm("adagrad", renamed={"initial_accum": "initial_accumulator_value"}),
    FTRL: Algorithm("ftrl", fixed={"maximize": False}, counts=False, divides_by_lr=True),
}


def algorithm_of(optimizer: Optimizer) -> Algorithm | None:
    """A subclass passes for its base as long as it has not changed `step`, as AdamW has not."""
    for kind, algorithm in ALGORITHMS.items():
        if isinstance(optimizer, kind) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step):
            return algorithm
    return None
