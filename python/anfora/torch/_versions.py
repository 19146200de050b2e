"""Checks the recording once, on a version of PyTorch that has not been tested."""

import copy
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anfora._native import Error
from anfora.torch import _private

# The oldest and the newest that are supported, which `scripts/test-versions` reads from here.
TESTED = "2.11", "2.16"
_is_checking = False


def can_record(compile: Callable[[Any], Any], strict: bool) -> bool:
    """`compile` must take a function, and be strict."""
    if _is_checking or ".".join(torch.__version__.split(".")[:2]) in TESTED:
        return True
    if fault := _fault(compile):
        what = (
            f"Anfora has not been tested with PyTorch {torch.__version__}, and its self-check fails ({fault})"
        )
        if strict:
            raise Error(what)
        _warn(f"{what}, so everything runs in PyTorch")
    return not fault


@functools.cache
def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=5)


@functools.cache
def _fault(compile: Callable[[Any], Any]) -> str:
    global _is_checking
    if _private.MISSING:
        return f"it lacks {', '.join(_private.MISSING)}"
    # Without a GPU, PyTorch 2.11 gives the whole process an object of the first thread that makes a fake
    # tensor, and frees it when that thread ends. So that must not be the thread below.
    _private.ensure_device_guard()
    _is_checking = True
    try:
        # Another thread has none of the caller's modes, and keeps any that a failure leaves behind.
        with torch.random.fork_rng([]), ThreadPoolExecutor(1) as thread:
            error = thread.submit(_check, compile).exception()
    finally:
        _is_checking = False
    return f"{type(error).__name__}: {error}" if error else ""


def _check(compile: Callable[[Any], Any]) -> None:
    """A whole step and a forward pass, each recorded, skipped, and at another size."""
    layers = nn.Linear(4, 8, device="cpu"), nn.Tanh(), nn.Linear(8, 3, device="cpu")
    model = nn.Sequential(*layers).float()
    batches = [torch.randn(rows, 4, dtype=torch.float32, device="cpu") for rows in (2, 2, 2, 3, 4)]
    found, expected = (_train(copy.deepcopy(model), batches, wrap) for wrap in (compile, lambda plain: plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def _train(model: nn.Module, batches: list[Tensor], wrap: Callable[[Any], Any]) -> list[Tensor]:
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []

    def forward(x: Tensor) -> Tensor:
        y: Tensor = checkpoint(model, x, use_reentrant=False)
        return y.square().mean()

    def step(x: Tensor) -> Tensor:
        (loss := model(x).sin().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()  # type: ignore[no-any-return]

    forward, step = wrap(forward), wrap(step)
    for x in batches:
        forward(x).backward()
        seen.append(step(x))
    return [*seen, *model.parameters()]
