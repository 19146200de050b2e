"""Compares compiled updates with PyTorch's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from anfora._native import Error
from anfora.torch._tape.meta import as_real

# The share by which results may differ in f32. Adaptive optimizers magnify the rounding of small gradients.
_TOLERANCE = 0.02


def verify(
    state: Callable[[], dict[str, Tensor]],
    train: Callable[[], list[Tensor]],
    rehearsing: Callable[..., AbstractContextManager[Any]],
) -> float:
    """`train` gives its losses, and `state` the tensors to compare."""

    def copies() -> dict[str, Tensor]:
        return {name: as_real(x).detach().to(torch.float64, copy=True) for name, x in state().items()}

    starts, outcomes = copies(), []
    for is_eager in (False, True):
        with rehearsing(is_eager=is_eager):
            losses = [loss.double().reshape(()) for loss in train()]
            outcomes.append(
                (losses, {name: x - starts[name] for name, x in copies().items() if name in starts})
            )
    (losses, found), (expected_losses, expected) = outcomes
    # A gradient that is zero but for rounding, such as a key bias's, is judged by the size of the others.
    moved = [change.nan_to_num().abs() for change in expected.values() if change.nan_to_num().any()]
    typical = sum(float(change.sum()) for change in moved) / max(sum(change.numel() for change in moved), 1)
    errors = {
        f"the loss of call {at + 1}": float((loss - wanted).abs() / wanted.abs().clamp(min=1e-6))
        for at, (loss, wanted) in enumerate(zip(losses, expected_losses, strict=True))
    }
    for name, change in expected.items():
        size = max(float(change.nan_to_num().norm()), typical * change.numel() ** 0.5, 1e-30)
        difference = torch.where(starts[name].isfinite(), found[name] - change, 0)
        errors[f"the change to `{name}`"] = float(difference.norm()) / size
    for what, error in errors.items():
        if not error <= _TOLERANCE:
            raise Error(f"{what} differs from eager PyTorch's by {error:.2g} of its size")
    return max(errors.values())
