"""Memory for large results, such as gradients. A fresh block would fault in its pages at every call."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from anfora.torch import _private

# The C library keeps smaller blocks itself.
LEAST_BYTES = 1 << 17
_CPU = torch.device("cpu")
# So many of a call's own latest blocks of a size are looked at too.
_RECENT = 4


class Pool:
    """Gives out again what this call or the last gave out, once nothing refers to it."""

    def __init__(self) -> None:
        self._spare: dict[int, list[torch.UntypedStorage]] = {}
        self._given: dict[int, list[torch.UntypedStorage]] = {}
        # The sizes of the last call, and those of them that the call before it had too.
        self._sizes, self._steady = set[int](), set[int]()

    def turn(self) -> None:
        self._steady, self._sizes = self._sizes.intersection(self._given), set(self._given)
        self._spare, self._given = self._given, {}

    def take(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int) -> Tensor:
        if size not in self._spare:
            # The shapes are others now, but for those of the parameters' gradients.
            self._spare = {other: blocks for other, blocks in self._spare.items() if other in self._steady}
        spare, given = self._spare.get(size, []), self._given.setdefault(size, [])
        while spare and not _is_free(spare, -1, size):
            spare.pop()
        # The pieces of a backward pass each hand a gradient on to the next.
        recent = (at for at in range(-min(len(given), _RECENT), 0) if _is_free(given, at, size))
        blocks, at = (spare, -1) if spare else (given, next(recent, 0))
        if at:
            tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(blocks.pop(at), 0, shape, strides)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        given.append(tensor.untyped_storage())
        return tensor


def _is_free(blocks: list[torch.UntypedStorage], at: int, size: int) -> bool:
    """NumPy's views and other processes are told by `resizable` and `is_shared`."""
    # Whether passing a local variable adds a reference depends on Python's version, so this counts first.
    references, storage = sys.getrefcount(blocks[at]), blocks[at]
    is_unheld = references == 2 and _private.storage_use_count(storage._cdata) == 1
    return is_unheld and storage.resizable() and not storage.is_shared() and storage.nbytes() == size
