"""Objects that keep their state in C: which can be compared and put back, and which may change unseen."""

import pickle
import random
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

# A larger array may be a whole data set, too dear to copy for each call.
_MAX_ARRAY_BYTES = 1 << 20
_STREAMS, _SYSTEM = ("print", "open", "input", "breakpoint"), ("posix", "nt")
_QUERIES = ("get", "fspath", "stat", "lstat", "cpu_count", "sched_get", "_path")


def default_generators() -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]


def resetter(value: Any) -> Callable[[], Any] | None:
    """What gives a random generator or an array its present state again."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
        return partial(np.copyto, value, np.array(value))
    return None


def state_of(reset: Any) -> bytes:
    """The state that a resetter gives, in a form to compare."""
    state = reset.args[-1]
    return bytes(state.numpy()) if isinstance(state, torch.Tensor) else pickle.dumps(state)


def may_have_effects(value: Any) -> bool:
    """True of a file, an iterator, a queue or `print`, and false of a clock, a class or a date."""
    if isinstance(value, types.BuiltinFunctionType):
        is_system = value.__module__ in _SYSTEM and not value.__name__.startswith(_QUERIES)
        return is_system or value.__name__ in _STREAMS
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    kind: Any = type(value)
    is_constant = kind.__hash__ not in (None, object.__hash__) or callable(value)
    return not (is_constant or kind is types.FrameType or kind.__module__.startswith("torch"))
