"""NumPy arrays to and from the native module, which sees a type name, a shape and bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anfora._native import Error

Incoming = tuple[str, tuple[int, ...], NDArray[np.uint8]]
Outgoing = tuple[str, list[int], bytearray]

_DTYPES = {
    "bool": "bool",
    "i32": "int32",
    "i64": "int64",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def pack(name: str, value: ArrayLike) -> Incoming:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as cause:
        raise Error(f"`{name}` is not an array: {cause}") from cause
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _NAMES:
        if dtype.kind not in "iu" or array.max(initial=0) > np.iinfo(np.int64).max:
            raise Error(f"`{name}` has elements of type {array.dtype}, which no model takes")
        dtype = np.dtype(np.int64)
    return _NAMES[dtype], array.shape, np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)


def unpack(array: Outgoing) -> NDArray[Any]:
    name, shape, data = array
    return np.frombuffer(data, _DTYPES[name]).reshape(shape)


def pack_call(
    names: Sequence[str], args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]
) -> list[Incoming]:
    """The arrays of a call, given by position or by name, in the order of `names`."""
    rest = names[len(args) :]
    if len(args) > len(names) or set(kwargs) != set(rest):
        given = ", ".join([f"{len(args)} by position", *kwargs])
        raise Error(f"expected {len(names)} arrays ({', '.join(names)}), but got {given}")
    return [pack(name, value) for name, value in zip(names, [*args, *(kwargs[n] for n in rest)], strict=True)]
