"""Runs a compiled module on PyTorch's tensors, in their own memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora._native import TorchProgram
from anfora.torch import _private
from anfora.torch._run.pool import LEAST_BYTES, Pool
from anfora.torch._tape.meta import DTYPES, STORED_AS, Meta, dense_strides

# The value of each symbol.
Bindings = tuple[int, ...]

_MAX_SHAPES = 4096
address_of = Tensor.data_ptr


def crosses_as_it_is(meta: Meta, device: torch.device) -> bool:
    return (
        meta.device == device
        and (meta.dtype.is_complex or STORED_AS[meta.dtype] is meta.dtype)
        and meta.is_dense
    )


def _layout(stored: Sequence[int], dtype: torch.dtype, meta: Meta | None) -> tuple[Any, Any, torch.dtype]:
    """The shape, strides and type of an output that a program gives with these sizes, in memory's order."""
    order = meta.order if meta else list(range(len(stored)))
    shape = tuple(stored[order.index(axis)] for axis in range(len(order)))
    strides = meta.strides if meta and meta.is_static else dense_strides(shape, order)
    return shape, strides, meta.dtype if meta and meta.dtype.is_complex else dtype


class Program:
    """`outputs` describe the first outputs. Any others are for another program alone."""

    def __init__(
        self, native: TorchProgram, device: torch.device, outputs: Sequence[Meta], pool: Pool
    ) -> None:
        self.native, self.device, self._outputs, self._pool = native, device, outputs, pool
        self._cuda_index = device.index if device.type == "cuda" else None
        self._converted = [at for at, meta in enumerate(outputs) if not crosses_as_it_is(meta, device)]
        # The shape, strides and type of each output, and its bytes if it comes from the pool.
        self._planned: dict[Bindings, list[tuple[Any, Any, torch.dtype, int]]] = {}

    def plan(self, bindings: Bindings) -> list[tuple[Any, Any, torch.dtype, int]]:
        if len(self._planned) == _MAX_SHAPES:
            self._planned.clear()
        planned = []
        for at, (stored, name, is_room) in enumerate(self.native.plan(bindings)):
            meta, dtype = self._outputs[at] if at < len(self._outputs) else None, DTYPES[name]
            size = math.prod(stored) * dtype.itemsize
            layout = _layout(stored, dtype, None if is_room else meta)
            planned.append((*layout, size if size >= LEAST_BYTES and self.device.type == "cpu" else 0))
        self._planned[bindings] = planned
        return planned

    def run(
        self, numbers: list[float], bindings: Bindings, addresses: list[int], among: Any = None
    ) -> list[Tensor]:
        """The addresses are those of the inputs and then the weights."""
        device, take = self.device, self._pool.take
        outputs = [
            take(shape, strides, dtype, size)
            if size
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, size in self._planned.get(bindings) or self.plan(bindings)
        ]
        stream = 0 if self._cuda_index is None else _private.current_raw_stream(self._cuda_index)
        places = [*addresses, *map(address_of, outputs)]
        for at, stored in self.native.run(numbers, bindings, places, stream, among and among()):
            room, meta = outputs[at], self._outputs[at] if at < len(self._outputs) else None
            shape, strides, dtype = _layout(stored, room.dtype, meta)
            outputs[at] = room.new_empty(0, dtype=dtype).set_(room.untyped_storage(), 0, shape, strides)
        for at in self._converted:
            outputs[at] = outputs[at].to(self._outputs[at].device, self._outputs[at].dtype)
        return outputs
