"""Finds whether random generators have drawn, and puts them back as they were."""

import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch


def default_generators() -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]


def resetter(value: Any) -> Callable[[], Any]:
    """What gives a generator its present state again. For any other value it does nothing."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return lambda: None


def state_of(value: Any) -> bytes:
    """Empty for what is no generator."""
    states = getattr(resetter(value), "args", ())[-1:]
    return b"".join(bytes(x.numpy()) if isinstance(x, torch.Tensor) else pickle.dumps(x) for x in states)
