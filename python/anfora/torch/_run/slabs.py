"""One block for all that a forward pass saves. It comes back at the same address, as a GPU's graphs need."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from anfora.torch._run.pool import LEAST_BYTES

# A slab that so many calls have not taken is let go.
_SLAB_CALLS = 64


class Lease:
    """Nobody else gets the slab while this lives."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        # Those of the saved values.
        self.addresses: list[int] = []


@dataclass
class _Slab:
    memory: Tensor
    place: Hashable
    lease: Callable[[], Lease | None]
    age: int = 0


class Slabs:
    def __init__(self) -> None:
        self._slabs: list[_Slab] = []

    def turn(self) -> None:
        for slab in self._slabs:
            slab.age += 1
        self._slabs = [slab for slab in self._slabs if slab.age < _SLAB_CALLS]

    def lease(self, size: int, device: torch.device, stream: int) -> Lease:
        if size < LEAST_BYTES:
            return Lease(torch.empty(size, dtype=torch.uint8, device=device))
        place, slabs = (device, stream), self._slabs
        free = [at for at, slab in enumerate(slabs) if slab.place == place and not slab.lease()]
        free.sort(key=lambda at: len(slabs[at].memory))
        if (at := next((at for at in free if len(slabs[at].memory) >= size), None)) is not None:
            lease = Lease(slabs[at].memory)
            slabs[at] = _Slab(lease.memory, place, weakref.ref(lease))
            return lease
        # One that has been outgrown goes first, so that the two need not fit together.
        if free:
            del slabs[free[-1]]
        lease = Lease(torch.empty(size, dtype=torch.uint8, device=device))
        slabs.append(_Slab(lease.memory, place, weakref.ref(lease)))
        return lease
