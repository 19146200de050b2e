"""Runs a compiled module on PyTorch's tensors, in their own memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anfora._native import TorchProgram
from anfora.torch import _private
from anfora.torch._run.pool import LEAST_BYTES, Pool
from anfora.torch._run.slabs import Lease, Slabs
from anfora.torch._tape.meta import DTYPES, STORED_AS, Meta, dense_strides

# The value of each symbol.
Bindings = tuple[int, ...]

_MAX_SHAPES = 4096
_ALIGNMENT = 256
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


class Planned(NamedTuple):
    # The shape, strides and type of each output, and its bytes if it comes from the pool.
    outputs: list[tuple[Any, Any, torch.dtype, int]]
    # Where each saved value starts in a slab, and where the last ends.
    offsets: list[int]

    @property
    def bytes(self) -> int:
        return (
            sum(math.prod(shape) * dtype.itemsize for shape, _, dtype, _ in self.outputs) + self.offsets[-1]
        )


class Program:
    """`outputs` describe the first outputs. Others carry checks, or if it `saves` are for another program."""

    def __init__(
        self,
        native: TorchProgram,
        device: torch.device,
        outputs: Sequence[Meta],
        pool: Pool,
        saves: bool = False,
    ) -> None:
        self.native, self.device, self._outputs, self._pool = native, device, outputs, pool
        self._saves = saves
        self._cuda_index = device.index if device.type == "cuda" else None
        self._converted = [at for at, meta in enumerate(outputs) if not crosses_as_it_is(meta, device)]
        self._planned: dict[Bindings, Planned] = {}

    def plan(self, bindings: Bindings) -> Planned:
        if len(self._planned) == _MAX_SHAPES:
            self._planned.clear()
        found, outputs = self.native.plan(bindings), []
        sizes = [math.prod(stored) * DTYPES[name].itemsize for stored, name, _ in found]
        metas = [*self._outputs, *[None] * (0 if self._saves else len(found) - len(self._outputs))]
        for meta, (stored, name, is_room), size in zip(metas, found, sizes, strict=False):
            layout = _layout(stored, DTYPES[name], None if is_room else meta)
            outputs.append((*layout, size if size >= LEAST_BYTES and self.device.type == "cpu" else 0))
        saved = (size + -size % _ALIGNMENT for size in sizes[len(outputs) :])
        planned = self._planned[bindings] = Planned(outputs, list(itertools.accumulate(saved, initial=0)))
        return planned

    def _stream(self) -> int:
        return 0 if self._cuda_index is None else _private.current_raw_stream(self._cuda_index)

    def room_to_save(self, bindings: Bindings, slabs: Slabs) -> Lease:
        *offsets, size = (self._planned.get(bindings) or self.plan(bindings)).offsets
        lease = slabs.lease(size, self.device, self._stream())
        lease.addresses = list(map(address_of(lease.memory).__add__, offsets))
        return lease

    def run(
        self, numbers: list[float], bindings: Bindings, addresses: list[int], among: Any = None,
        saved: Sequence[int] = (),
    ) -> list[Tensor]:  # fmt: skip
        """The addresses are those of the inputs and then the weights."""
        device, take = self.device, self._pool.take
        outputs = [
            take(shape, strides, dtype, size)
            if size
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, size in (self._planned.get(bindings) or self.plan(bindings)).outputs
        ]
        places = [*addresses, *map(address_of, outputs), *saved]
        for at, stored in self.native.run(numbers, bindings, places, self._stream(), among and among()):
            if at < len(self._outputs):
                room = outputs[at]
                shape, strides, dtype = _layout(stored, room.dtype, self._outputs[at])
                outputs[at] = room.new_empty(0, dtype=dtype).set_(room.untyped_storage(), 0, shape, strides)
        for at in self._converted:
            outputs[at] = outputs[at].to(self._outputs[at].device, self._outputs[at].dtype)
        return outputs
