"""The FTRL optimizer, which PyTorch lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from anfora._native import check_optimizer


class FTRL(Optimizer):
    """Follow the regularised leader, with MindSpore's formula and defaults.

    `l1` drives weights to exactly zero. It works in `train_step` and in an eager loop alike.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        initial_accum: float = 0.1,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {
            "lr": lr, "l1": l1, "l2": l2, "lr_power": lr_power, "initial_accum": initial_accum,
            "weight_decay": weight_decay,
        }  # fmt: skip
        check_optimizer(("ftrl", list(settings.items())))
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.to_dense(), group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["accum"] = torch.full_like(parameter, group["initial_accum"])
            state["linear"] = torch.zeros_like(parameter)
        accum, linear, lr, power = state["accum"], state["linear"], group["lr"], -group["lr_power"]
        gradient = gradient.add(parameter, alpha=group["weight_decay"])
        old_scale = accum.pow(power)
        scale = accum.add_(gradient.square()).pow(power)
        linear.add_(gradient - (scale - old_scale) / lr * parameter)
        shrunk = (linear.sign() * group["l1"] - linear) / (scale / lr + 2 * group["l2"])
        parameter.copy_(torch.where(linear.abs() <= group["l1"], 0.0, shrunk))
