"""Takes the tensors out of nested arguments and results, and puts others in their places."""

import enum
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anfora._native import Error

# All of a value but its tensors. Two values with equal outlines differ only in those.
Outline = tuple[str, type, Any] | None

_ATOMS = (
    types.NoneType, bool, int, float, str, bytes, range, enum.Enum, type, np.generic, torch.dtype,
    torch.device, torch.nn.Module, types.FunctionType, types.BuiltinFunctionType, types.MethodType,
)  # fmt: skip


def flatten(value: Any, tensors: list[Tensor]) -> Outline:
    """Appends the tensors in `value` to `tensors`, and gives the rest."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if isinstance(value, torch.SymInt):
        value = int(value)
    kind = type(value)
    if isinstance(value, tuple | list):
        return "items", kind, tuple([flatten(item, tensors) for item in value])
    if isinstance(value, _ATOMS):
        return "atom", kind, value
    if isinstance(value, Mapping):
        return "mapping", kind, tuple([(key, flatten(item, tensors)) for key, item in value.items()])
    if hasattr(value, "__dict__"):
        return "object", kind, flatten(vars(value), tensors)
    raise Error(
        f"a compiled step cannot take or return a {kind.__module__}.{kind.__qualname__}: "
        "use tensors and numbers, in tuples, lists, dictionaries or plain objects"
    )


def unflatten(outline: Any, tensors: Iterator[Tensor]) -> Any:
    if outline is None:
        return next(tensors)
    form, kind, content = outline
    if form == "atom":
        return content
    if form == "items":
        items = [unflatten(item, tensors) for item in content]
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    if form == "mapping":
        entries = {key: unflatten(item, tensors) for key, item in content}
        return entries if hasattr(kind, "default_factory") else kind(entries)
    instance = kind.__new__(kind)
    vars(instance).update(unflatten(content, tensors))
    return instance
