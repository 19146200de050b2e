"""Operators whose result has a size that depends on a mask. The count is read, and the rest recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch._record import values
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.operators import Aten


def _nonzero(recorder: Recorder, x: Tensor) -> Tensor:
    mask = x if x.dtype is torch.bool else x != 0
    # A count that was worked out on the side must be the program's too.
    if not (peek := values.peek_at(recorder, mask)).is_exact or not peek.is_cheap:
        recorder.flush()
    total = mask.sum()
    # A count that is one of the mask's sizes may well follow that size from batch to batch.
    sizes = [size for size in (*mask.shape[:1], mask.numel()) if isinstance(size, torch.SymInt)]
    count = next((size for size in sizes if total == size), None)
    return torch.nonzero_static(mask, size=int(total) if count is None else count)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def select(recorder: Recorder, operator: Aten, args: Sequence[Any]) -> Any:
    """Needs the recording active. Gives `NotImplemented` for another operator, or a mask that is unfit."""
    match operator.name:
        case "nonzero.default":
            return _nonzero(recorder, args[0])
        case "masked_select.default" if args[1].dtype is torch.bool:
            x, mask = torch.broadcast_tensors(*args)
            return x.flatten()[_nonzero(recorder, mask.flatten())[:, 0]]
        case "index.Tensor" if _fit(*args):
            lists = [_nonzero(recorder, index).unbind(1) if is_mask(index) else [index] for index in args[1]]
            return operator.overload(args[0], [index for indices in lists for index in indices])
    return NotImplemented


def _fit(x: Tensor, indices: Sequence[Any]) -> bool:
    axis = 0
    for index in indices:
        if is_mask(index) and (not index.ndim or index.shape != x.shape[axis : axis + index.ndim]):
            return False
        axis += index.ndim if is_mask(index) else 1
    return any(map(is_mask, indices))
