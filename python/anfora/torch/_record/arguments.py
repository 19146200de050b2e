"""Turns an operator's arguments into a key for the tree of calls, and real tensors into slots."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from anfora.torch import _private
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._tape.call import INTEGER, REAL, TENSOR, Exact
from anfora.torch._tape.meta import STORED_AS
from anfora.torch._tape.operators import Lifts
from anfora.torch._tape.sizes import Size

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

_ATOMS = {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_BOOLEANS = Exact("", bool), Exact("true", bool)
# Numbers cross into a program as doubles.
_MAX_LIFTED = 2**53
_UNUSUAL = [
    getattr(_private.DispatchKey, name)
    for name in (
        "Python",
        "Conjugate",
        "Negative",
        "ZeroTensor",
        "FuncTorchGradWrapper",
        "FuncTorchBatched",
        "Functionalize",
    )
]
_usual_keys: dict[int, bool] = {}


class Foreign(Exception):
    """An argument that a program cannot take. It says which, unless nobody need hear of it."""


def check_plain(tensor: Tensor) -> None:
    keys = _private.dispatch_keys(tensor)
    if (is_usual := _usual_keys.get(keys.raw_repr())) is None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
        is_usual = is_dense and tensor.device.type in ("cpu", "cuda") and not any(map(keys.has, _UNUSUAL))
        _usual_keys[keys.raw_repr()] = is_usual
    kind, dtype = type(tensor), tensor.dtype
    if (
        not is_usual
        or dtype not in STORED_AS
        or not (kind is Tensor or kind is nn.Parameter or _is_inert(kind))
    ):
        raise Foreign(f"a {kind.__name__} of {dtype} and {tensor.layout} on {tensor.device}")
    # A generator takes its state back with no operator, so that must never be a stand-in.
    if dtype is torch.uint8 and tensor.shape == _generator_state():
        raise Foreign("")


def is_frozen_wrapper(value: Any) -> bool:
    """Whether it is a subclass that holds plain tensors and gets no gradient, as a quantised weight does."""
    return hasattr(type(value), "__tensor_flatten__") and not (value.requires_grad or value.is_nested)


def _is_inert(kind: Any) -> bool:
    return kind.__torch_function__ is _private.no_torch_function


@functools.cache
def _generator_state() -> torch.Size:
    return torch.get_rng_state().shape


class Arguments:
    """The tensors and the numbers of one call, in order."""

    __slots__ = ("_recorder", "numbers", "slots", "tensors")

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.tensors: list[Tensor] = []
        self.slots: list[int] = []
        self.numbers: list[Any] = []

    def frozen(self, value: Any, lifts: Lifts | None = None) -> Any:
        kind = type(value)
        if kind is StandIn and value._owner is self._recorder:
            self.tensors.append(value)
            self.slots.append(value._slot)
            return TENSOR
        if kind is int:
            if lifts is not Lifts.ANY or not -_MAX_LIFTED < value < _MAX_LIFTED:
                return value
            self.numbers.append(value)
            return INTEGER
        if kind is list or kind is tuple or kind is torch.Size:
            return tuple([self.frozen(item, lifts) for item in value])
        if kind in _ATOMS:
            return value
        if kind is Tensor or kind is nn.Parameter:
            self.tensors.append(value)
            self.slots.append(self._recorder.pending.borrow(value))
            return TENSOR
        if isinstance(value, Tensor):
            is_own = isinstance(value, StandIn) and value._owner is self._recorder
            self.tensors.append(value if is_own else real(value))
            self.slots.append(self._recorder.slot(self.tensors[-1]))
            return TENSOR
        if kind is bool or kind is torch.SymBool:
            return _BOOLEANS[bool(value)]
        if kind is float or kind is torch.SymFloat:
            if lifts is None or (lifts is Lifts.OTHER_REALS and not value):
                return Exact(repr(float(value)), float)
            self.numbers.append(float(value))
            return REAL
        if kind is complex:
            return Exact(repr(value), complex)
        if kind is torch.SymInt:
            return Size(value)
        raise Foreign(f"a {kind.__name__}")
