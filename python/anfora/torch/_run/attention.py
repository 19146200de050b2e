"""Lends PyTorch's kernels for attention to programs on a GPU, as `HostKernels` in `crates/cuda` asks.

Half floats get FlashAttention, and `f32` the memory-efficient kernel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from anfora.torch import _private
from anfora.torch._tape.meta import DTYPES

Layout = tuple[Sequence[int], Sequence[int]]

_aten = torch.ops.aten
# A launch has the batch and the heads as the second and third axes of its grid.
_MAX_GRID = 65_535
# The most rows and columns of a tile, to which the kernels round up their sums.
_TILE_ROWS, _TILE_COLUMNS = 128, 64
# The memory-efficient kernel reads its log-sum-exp in blocks of this many queries.
_LOG_SUM_EXP_BLOCK = 32
# For the allocator's rounding, and tensors of a few bytes.
_SLACK_BYTES = 8 << 20


def sums_in_fixed_order() -> bool:
    """Whether FlashAttention's backward pass does. Only this setting decides, and all threads share it."""
    is_asked = torch.are_deterministic_algorithms_enabled()
    return is_asked and not torch.is_deterministic_algorithms_warn_only_enabled()


class Pass(NamedTuple):
    dtype: str
    is_causal: bool
    is_backward: bool
    scale: float
    # Extents and strides, along the batch, heads, rows and columns. First come the queries, keys, values and
    # output. A backward pass has the output's gradient, and then the other three. Last is the log-sum-exp.
    arrays: Sequence[Layout]

    @property
    def is_half(self) -> bool:
        return DTYPES[self.dtype].itemsize == 2


class AttentionKernels:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def workspace_bytes(self, description: tuple[object, ...]) -> int | None:
        call = Pass._make(description)
        if not self._has_kernel(call):
            return None
        return _most_bytes(call, torch.cuda.get_device_properties(self._device).multi_processor_count)

    def reserve(self, size: int, stream: int) -> bool:
        """The block stays in the stream's cache, from which the calls then take theirs."""
        try:
            address = torch.cuda.caching_allocator_alloc(size, self._device, stream)
        except torch.OutOfMemoryError:
            return False
        torch.cuda.caching_allocator_delete(address)
        return True

    def attend(self, description: tuple[object, ...], addresses: Sequence[int], stream: int) -> None:
        call, device = Pass._make(description), self._device
        # `ExternalStream` would make a new stream for zero.
        queue = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with _private.DisableTorchFunction(), _private.DisableTorchDispatch(), torch.cuda.stream(queue):
            dtypes = [*[DTYPES[call.dtype]] * (len(addresses) - 1), torch.float32]
            *arrays, per_query = map(self._view, addresses, dtypes, call.arrays)
            # The kernels have the rows before the heads.
            arrays, log_sum_exp = [array.transpose(1, 2) for array in arrays], per_query.squeeze(3)
            if call.is_backward:
                places, results = arrays[5:], _backward(call, log_sum_exp, *arrays[:5])
            else:
                places, results = [arrays[3], log_sum_exp], _forward(call, *arrays[:3])
            for place, result in zip(places, results, strict=True):
                place.copy_(result)

    def _view(self, address: int, dtype: torch.dtype, layout: Layout) -> Tensor:
        extents, strides = layout
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))
        storage = _private.storage_at(address, self._device, span * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, extents, strides)

    def _has_kernel(self, call: Pass) -> bool:
        shapes = [extents for extents, _ in call.arrays[:3]]
        (batch, heads, queries, width), _, (_, key_heads, keys, value_width) = shapes
        if call.is_half:
            # Its causal mask ends in the last key, where ours starts in the first.
            fits = width == value_width and (queries == keys or not call.is_causal)
            fits &= sums_in_fixed_order() or not call.is_backward
        else:
            fits = heads == key_heads
        if not fits or max(batch, heads) > _MAX_GRID:
            return False
        # PyTorch knows the rest: the GPU, its own build, and whether the user has turned the kernel off.
        with (
            _private.DisableTorchFunction(),
            _private.DisableTorchDispatch(),
            torch.cuda.device(self._device),
        ):
            query, key, value = (self._view(0, DTYPES[call.dtype], layout) for layout in call.arrays[:3])
            operands = cuda.SDPAParams(query, key, value, None, 0.0, call.is_causal, heads != key_heads)
            can_use = cuda.can_use_flash_attention if call.is_half else cuda.can_use_efficient_attention
            return can_use(operands)


def _forward(call: Pass, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    queries, keys = query.size(1), key.size(1)
    if call.is_half:
        output, log_sum_exp, *_ = _aten._flash_attention_forward.default(
            query, key, value, None, None, queries, keys, 0.0, call.is_causal, False, scale=call.scale
        )
    else:
        output, log_sum_exp, *_ = _aten._efficient_attention_forward.default(
            query, key, value, None, None, None, None, None, 0.0, int(call.is_causal), True, scale=call.scale
        )
    return output, log_sum_exp[..., :queries]


def _backward(
    call: Pass, log_sum_exp: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, seed: Tensor
) -> Sequence[Tensor]:
    lengths, operands = (query.size(1), key.size(1)), (seed, query, key, value)
    if call.is_half:
        # In the place of the state of dropout's generator.
        unread = query.new_empty(2, dtype=torch.uint64)
        gradients = _aten._flash_attention_backward.default(
            *operands, output, log_sum_exp, None, None, *lengths, 0.0, call.is_causal, unread, unread,
            scale=call.scale,
        )  # fmt: skip
    else:
        unread = query.new_empty((), dtype=torch.int64)
        padded = torch.constant_pad_nd(log_sum_exp, (0, -lengths[0] % _LOG_SUM_EXP_BLOCK), math.inf)
        # It takes the output to be dense without checking, and sums in no fixed order if it splits the keys.
        gradients = _aten._efficient_attention_backward.default(
            *operands, None, output.contiguous(), None, None, *lengths, padded, 0.0, unread, unread,
            int(call.is_causal), False, scale=call.scale, num_splits_key=1,
        )  # fmt: skip
    return list(gradients[:3])


def _most_bytes(call: Pass, multiprocessors: int) -> int:
    """A bound on what the kernels allocate, read from their source."""
    (batch, heads, queries, width), (_, key_heads, keys, _) = call.arrays[0][0], call.arrays[1][0]
    query, key, value, output = (
        math.prod(extents) * DTYPES[call.dtype].itemsize for extents, _ in call.arrays[:4]
    )
    rows = batch * heads * (queries + -queries % _TILE_ROWS)
    # A copy of the queries in `f32`, with some statistics.
    sums = 4 * rows * (width + -width % _TILE_COLUMNS + 2)
    if not call.is_backward:
        # FlashAttention divides the keys among blocks, if the queries are too few to fill the GPU.
        is_split = call.is_half and batch * heads * math.ceil(queries / 64) < 2 * multiprocessors
        return _SLACK_BYTES + output + 4 * rows + is_split * min(math.ceil(keys / 64), 128) * sums
    # Beside the results, the output and its gradient may be made dense.
    size = _SLACK_BYTES + query + key + value + 2 * output
    if not call.is_half:
        return size + output + sums + 8 * rows
    by_each_head = (key + value) * heads // key_heads if heads > key_heads else 0
    return size + by_each_head + math.ceil(multiprocessors / (batch * heads)) * sums
