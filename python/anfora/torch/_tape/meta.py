"""All that a compiled program knows of a tensor: its shape, layout, element type and device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The element type in which each of PyTorch's crosses into a program. A complex number is a pair.
STORED_AS = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16), torch.int32),
    **{t: t for t in (torch.bool, torch.int32, torch.int64)},
    **{t: t for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
DTYPES = {
    "bool": torch.bool, "i32": torch.int32, "i64": torch.int64,
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
}  # fmt: skip


def hint(size: Any) -> int:
    """What a size is in this recording. Asking does not fix a symbolic one to that value."""
    return size if isinstance(size, int) else int(size.node.hint)


class Meta(NamedTuple):
    """Sizes and strides may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Meta":
        return Meta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(map(hint, self.shape))

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum((hint(size) - 1) * hint(step) for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.count else 0

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. They keep their own order unless it is dense in another."""
        axes = list(range(len(self.shape)))
        by_stride = sorted(axes, key=lambda axis: -hint(self.strides[axis]))
        return by_stride if not self._is_dense_in(axes) and self._is_dense_in(by_stride) else axes

    @property
    def is_dense(self) -> bool:
        return self._is_dense_in(self.order)

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share their memory."""
        reach = 0
        for stride, size in sorted(zip(map(hint, self.strides), map(hint, self.shape), strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def _is_dense_in(self, order: Sequence[int]) -> bool:
        expected = dense_strides(list(map(hint, self.shape)), order)
        axes = zip(self.shape, self.strides, expected, strict=True)
        return not self.count or all(hint(size) == 1 or hint(a) == b for size, a, b in axes)

    def densely(self) -> "Meta":
        """The layout that a copy of the tensor has."""
        return self if self.is_dense else self._replace(strides=dense_strides(self.shape, self.order))

    def in_words(self) -> "Meta | None":
        """What `as_words` gives, if it holds bytes that can be read so."""
        if self.dtype not in (torch.int8, torch.uint8) or not (
            self.shape and self.is_static and self.is_dense
        ):
            return None
        *outer, last = (self.shape[axis] for axis in self.order)
        shape = *outer, last // 4
        words = Meta(shape, dense_strides(shape, range(len(shape))), torch.int32, self.device)
        return words if self.count and last % 4 == 0 else None

    def hinted(self) -> "Meta":
        return self._replace(shape=tuple(map(hint, self.shape)), strides=tuple(map(hint, self.strides)))

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    strides, stride = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * (shape[axis] if hint(shape[axis]) else 1)
    return tuple(strides)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def as_stored(tensor: Tensor, order: Sequence[int], device: torch.device | str) -> Tensor:
    """The elements as a program takes them."""
    ordered = as_real(tensor.detach().permute(tuple(order))).resolve_neg()
    return ordered.to(device, STORED_AS[tensor.dtype]).contiguous()


def as_words(tensor: Tensor, words: Meta, order: Sequence[int]) -> Tensor:
    """The same memory, unless it is not aligned."""
    flat = tensor.permute(tuple(order)).reshape(-1)
    is_aligned = flat.data_ptr() % 4 == flat.storage_offset() % 4 == 0
    return (flat if is_aligned else flat.clone()).view(torch.int32).view(words.shape)


def bytes_of(tensor: Tensor, order: Sequence[int] | None = None) -> bytes:
    stored = as_stored(tensor, range(tensor.ndim) if order is None else order, "cpu")
    return stored.new_empty(stored.numel()).copy_(stored.flatten()).view(torch.uint8).numpy().tobytes()
