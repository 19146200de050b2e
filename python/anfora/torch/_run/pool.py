"""Memory for large results, such as gradients. A fresh block would fault in its pages at every call."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

# The C library keeps smaller blocks itself.
LEAST_BYTES = 1 << 17
_CPU = torch.device("cpu")


class Pool:
    """Gives out again what the last call gave out, once nothing refers to it."""

    def __init__(self) -> None:
        self._spare: dict[int, list[torch.UntypedStorage]] = {}
        self._given: dict[int, list[torch.UntypedStorage]] = {}
        # The sizes of the last call, and those of them that the call before it had too.
        self._sizes, self._steady = set[int](), set[int]()

    def turn(self) -> None:
        self._steady, self._sizes = self._sizes.intersection(self._given), set(self._given)
        self._spare, self._given = self._given, {}

    def take(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int) -> Tensor:
        if (spare := self._spare.get(size)) is None:
            # The shapes are others now, but for those of the parameters' gradients.
            self._spare = {other: blocks for other, blocks in self._spare.items() if other in self._steady}
        while spare:
            storage = spare.pop()
            # NumPy's views and other processes are told by the last two.
            is_free = sys.getrefcount(storage) == 2 and torch._C._storage_Use_Count(storage._cdata) == 1
            if is_free and storage.resizable() and not storage.is_shared() and storage.nbytes() == size:
                tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
                break
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        self._given.setdefault(size, []).append(tensor.untyped_storage())
        return tensor
