"""Operators whose sizes come from data, in terms of a count and of operators that are told it.

Each needs the recording active, and gives `NotImplemented` for arguments that it leaves to PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.counts import total_of
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.operators import Aten, aten

# `unique` sorts slices once for each of their elements.
_MAX_SLICE = 16


def _nonzero(recorder: Recorder, x: Tensor) -> Tensor:
    mask = x if x.dtype is torch.bool else x != 0
    return torch.nonzero_static(mask, size=total_of(recorder, mask))


def _positions(recorder: Recorder, mask: Tensor) -> Tensor:
    return _nonzero(recorder, mask.flatten())[:, 0]


def _masked_select(recorder: Recorder, x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[_positions(recorder, mask)]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _fit(x: Tensor, indices: Sequence[Any]) -> bool:
    axis = 0
    for index in indices:
        if is_mask(index) and (not index.ndim or index.shape != x.shape[axis : axis + index.ndim]):
            return False
        axis += index.ndim if is_mask(index) else 1
    return any(map(is_mask, indices))


def _by_positions(overload: Any) -> Callable[..., Any]:
    def index(recorder: Recorder, x: Tensor, indices: Sequence[Any], *others: Any) -> Any:
        if not _fit(x, indices):
            return NotImplemented
        lists = [_nonzero(recorder, index).unbind(1) if is_mask(index) else [index] for index in indices]
        return overload(x, [index for each in lists for index in each], *others)

    return index


def _repeat_interleave(recorder: Recorder, repeats: Tensor, *, output_size: None = None) -> Any:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return aten.repeat_interleave.Tensor(repeats, output_size=total_of(recorder, repeats.clamp(min=0)))


def _unique(
    recorder: Recorder, x: Tensor, dim: int | None, sorts: bool, wants_inverse: bool, wants_counts: bool
) -> Any:
    if x.is_complex() or (x.requires_grad and torch.is_grad_enabled()) or not x.ndim:
        return NotImplemented
    slices = x.flatten() if dim is None else x.movedim(dim, 0)
    width = math.prod(slices.shape[1:])
    if not isinstance(width, int) or not 0 < width <= _MAX_SLICE:
        return NotImplemented
    keys = slices.reshape(slices.shape[0], width)
    order = ranks = torch.arange(keys.shape[0], device=x.device)
    for column in reversed(range(width)) if sorts else ():
        order = order[keys[order, column].sort(stable=True).indices]
    keys = keys[order]
    starts = (keys != keys[(ranks - 1).clamp(min=0)]).any(1) | (ranks == 0)
    firsts, groups = order[_positions(recorder, starts)], starts.cumsum(0) - 1
    inverse = torch.zeros_like(order).index_add(0, order, groups) if wants_inverse else ranks[:0]
    counts = (
        torch.zeros_like(firsts).index_add(0, groups, torch.ones_like(groups)) if wants_counts else ranks[:0]
    )
    if dim is None:
        return slices[firsts], inverse.view(x.shape) if wants_inverse else inverse, counts
    return x.index_select(dim, firsts), inverse, counts


def _pack(recorder: Recorder, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x = x.transpose(0, 1) if batch_first and x.ndim > 1 else x
    if x.ndim < 2 or lengths.shape != x.shape[1:2] or lengths.dtype is not torch.int64 or not lengths.is_cpu:
        return NotImplemented
    is_valid = (lengths[:-1] >= lengths[1:]).all() & (lengths > 0).all() & (lengths <= x.shape[0]).all()
    _private.assert_async(is_valid, "the lengths are sorted, longest first, and from 1 to the padded length")
    is_live = torch.arange(x.shape[0], device="cpu")[:, None] < lengths
    rows = x.flatten(0, 1)[_positions(recorder, is_live).to(x.device)]
    return rows, is_live.sum(1)[: total_of(recorder, is_live[:, 0])]


def _unpack(
    recorder: Recorder, rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, total_length: int
) -> Any:
    if batch_sizes.ndim != 1 or batch_sizes.dtype is not torch.int64 or not rows.ndim:
        return NotImplemented
    sequences = torch.arange(int(batch_sizes[0]), device="cpu")
    is_live = sequences < batch_sizes[:, None]
    places = torch.where(is_live, (batch_sizes.cumsum(0) - batch_sizes)[:, None] + sequences, 0)
    is_row = is_live.view(*is_live.shape, *[1] * (rows.ndim - 1)).to(rows.device)
    x = rows[places.to(rows.device)].masked_fill(~is_row, padding)
    if total_length > 0:
        x = torch.cat([x, x.new_full([total_length - x.shape[0], *x.shape[1:]], padding)])
    return x.transpose(0, 1) if batch_first else x, is_live.sum(0)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "nonzero.default": _nonzero,
    "masked_select.default": _masked_select,
    "index.Tensor": _by_positions(aten.index.Tensor),
    "index_put.default": _by_positions(aten.index_put.default),
    "index_put_.default": _by_positions(aten.index_put_.default),
    "repeat_interleave.Tensor": _repeat_interleave,
    "_unique2.default": lambda recorder, x, _sorted=True, inverse=False, counts=False: _unique(
        recorder, x, None, True, inverse, counts
    ),
    "unique_dim.default": lambda recorder, x, dim, _sorted=True, inverse=False, counts=False: _unique(
        recorder, x, dim, True, inverse, counts
    ),
    "unique_consecutive.default": lambda recorder, x, inverse=False, counts=False, dim=None: _unique(
        recorder, x, dim, False, inverse, counts
    ),
    "_pack_padded_sequence.default": _pack,
    "_pad_packed_sequence.default": _unpack,
}


def select(recorder: Recorder, operator: Aten, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an operator that has been refused as it stands."""
    handler = _BY_NAME.get(operator.name)
    if handler is None or kwargs.get("output_size") is not None:
        return NotImplemented
    return handler(recorder, *args, **kwargs)
