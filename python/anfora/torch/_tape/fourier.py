"""Discrete Fourier transforms, as matrix products of real and imaginary parts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A real signal has no imaginary part.
Signal = tuple[Tensor, Tensor | None]
Parts = tuple[Tensor, Tensor]

# A longer axis is transformed as the two axes of a matrix, if its length has a divisor.
_MAX_DIRECT = 256


def _roots(rows: Any, columns: Any, length: Any, sign: int, like: Tensor) -> Parts:
    """`exp(sign · 2πi · row · column / length)`. Whole turns come off exactly, in integers."""
    is_small = isinstance(length, int) and length * length < 2**31
    row, column = (
        torch.arange(count, dtype=torch.int32 if is_small else torch.int64, device=like.device)
        for count in (rows, columns)
    )
    steps = row[:, None] * column % length
    angle = steps.to(like.dtype) / length * (sign * math.tau)
    # A half turn has no sine at all, so that the highest frequency of a real signal is real.
    return angle.cos(), torch.where(steps * 2 == length, 0.0, angle.sin())


def _along_last(signal: Signal, length: Any, count: Any, sign: int) -> Parts:
    """The first `count` frequencies of a signal that zeros pad to `length`."""
    re, im = signal
    is_long = isinstance(length, int) and length > _MAX_DIRECT
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0) if is_long else 1
    if rows == 1:
        cos, sin = _roots(re.shape[-1], count, length, sign, re)
        return (re @ cos, re @ sin) if im is None else (re @ cos - im @ sin, re @ sin + im @ cos)

    # Cooley and Tukey's split: down the columns, a twist, and then along the rows.
    columns = length // rows

    def folded(x: Tensor) -> Tensor:
        return F.pad(x, (0, length - x.shape[-1])).reshape(*x.shape[:-1], rows, columns).mT

    re, im = _along_last((folded(re), None if im is None else folded(im)), rows, rows, sign)
    cos, sin = _roots(columns, rows, length, sign, re)
    re, im = _along_last(((re * cos - im * sin).mT, (re * sin + im * cos).mT), columns, columns, sign)
    return re.mT.flatten(-2)[..., :count], im.mT.flatten(-2)[..., :count]


def _along(signal: Signal, axis: int, length: Any, count: Any, sign: int, normalization: int) -> Parts:
    """`normalization` is the power of the length's root by which the result is divided."""
    re, im = signal
    moved = re.movedim(axis, -1), None if im is None else im.movedim(axis, -1)
    re, im = (part.movedim(-1, axis) for part in _along_last(moved, length, count, sign))
    if not normalization:
        return re, im
    scale = re.new_full((), length).pow(-normalization / 2)
    return re * scale, im * scale


def of_complex(parts: Parts, axes: Sequence[int], normalization: int, forward: bool) -> Parts:
    for axis in axes:
        length = parts[0].shape[axis]
        parts = _along(parts, axis, length, length, -1 if forward else 1, normalization)
    return parts


def of_real(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Parts:
    length = x.shape[axes[-1]]
    parts = _along((x, None), axes[-1], length, length // 2 + 1 if onesided else length, -1, normalization)
    return of_complex(parts, axes[:-1], normalization, forward=True)


def to_real(parts: Parts, axes: Sequence[int], normalization: int, length: Any) -> Tensor:
    """The inverse of a one-sided transform. Each frequency counts for its mirror image too."""
    count = length // 2 + 1
    parts = of_complex(parts, axes[:-1], normalization, forward=False)
    re, im = (part.movedim(axes[-1], -1)[..., :count] for part in parts)
    frequency = torch.arange(re.shape[-1], device=re.device)
    weight = 1 + ((frequency > 0) & (frequency * 2 != length)).to(re.dtype)
    return _along((re * weight, im * weight), -1, length, length, 1, normalization)[0].movedim(-1, axes[-1])
