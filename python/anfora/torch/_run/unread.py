"""A result that is computed only if something reads it. It then becomes an ordinary tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private

_OUTLINE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes no memory, and holds NaN."""
    memory = torch.full((1,), torch.nan, dtype=dtype, device=device)
    return memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, [0] * len(shape))


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


def alias_of(result: Tensor) -> Tensor:
    """Another blank tensor, whose gradient goes to this one."""
    return _Linked.apply(result, lambda: blank(result.shape, result.dtype, result.device))  # type: ignore[no-any-return]


class Unread(Tensor):
    """It stands for a blank tensor in autograd's graph. C++ that is handed it finds the same history."""

    _result: Tensor
    _compute: Callable[[], Tensor] | None

    @staticmethod
    def of(result: Tensor, values: Callable[[], Tensor]) -> "Unread":
        unread: Unread = _Linked.apply(
            result,
            lambda: _private.make_wrapper_subclass(
                Unread, result.shape, dtype=result.dtype, device=result.device
            ),
        )
        unread._result, unread._compute = result, values
        return unread

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OUTLINE:
            with _private.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = _private.tree_map_only(Unread, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _private.tree_map_only(Unread, _values_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _values_of(unread: Unread) -> Tensor:
    return unread._compute() if unread._compute else unread._result


def read(unread: Any) -> Tensor:
    """C++ may still hold the tensor that it was. That leftover leads to the new one."""
    if not isinstance(unread, Unread):
        return unread  # type: ignore[no-any-return]
    if unread._compute is None:
        return unread._result
    result: Any = unread._result
    result.data = unread._compute()
    del unread._result, unread._compute
    _private.swap_tensor_impl(unread, result)
    set_class = object.__dict__["__class__"].__set__
    set_class(unread, Tensor)
    set_class(result, Unread)
    result._result, result._compute = unread, None
    return unread
