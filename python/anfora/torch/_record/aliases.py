"""Memory that can be reached by another way than the tensor that a tape has borrowed."""

import bisect
import ctypes
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from anfora.torch import _private
from anfora.torch._state.arrays import reachable_arrays
from anfora.torch._tape.meta import Meta

_MAX_STORAGES = 1 << 16


def _span(tensor: Tensor) -> tuple[int, int]:
    """That of its whole storage. An empty one still meets itself."""
    with _private.DisableTorchFunction():
        storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + max(storage.nbytes(), 1)


class Writes:
    """The borrowed slots that a tape writes, by address, as `from_dlpack` makes storages that overlap."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, int]] = []
        # For each span, the furthest end up to it.
        self._reaches: list[int] = []

    def add(self, written: dict[int, Tensor]) -> None:
        self._spans = sorted({*self._spans, *((*_span(x), slot) for slot, x in written.items())})
        self._reaches = list(itertools.accumulate((end for _, end, _ in self._spans), max))

    def to(self, tensor: Tensor) -> set[int]:
        try:
            start, end = _span(tensor) if self._spans else (0, 0)
        except RuntimeError:
            # It has no memory of its own, as a stand-in or another wrapper.
            return set()
        near = self._spans[bisect.bisect_right(self._reaches, start) : bisect.bisect(self._spans, (end,))]
        return {slot for _, own_end, slot in near if own_end > start}


class NumpyViews:
    """Tells which parameters a call could read or write through NumPy, which no recording sees.

    A storage that NumPy has seen cannot be resized, but nor can one from a file. So the call's code is
    searched for arrays, at first and whenever such a storage has more holders than before.
    """

    def __init__(self) -> None:
        # The function and the arguments of this call, until they have been searched.
        self.roots: Iterable[Any] = ()
        self._holders: dict[tuple[int, int], int] = {}
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note(self, *values: Any) -> None:
        self._arrays.update({id(x): x for x in values if isinstance(x, np.ndarray)})

    def reach(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage.resizable() or not tensor.is_cpu:
            return False
        key, holders = (storage._cdata, storage.data_ptr()), _private.storage_use_count(storage._cdata)
        if tensor.is_leaf and holders > self._holders.get(key, 0):
            if len(self._holders) == _MAX_STORAGES:
                self._holders.clear()
            self._holders[key], roots, self.roots = holders, self.roots, ()
            self.note(*reachable_arrays(roots))
        if not (arrays := list(self._arrays.values())):
            return False
        memory: Any = ctypes.c_char * Meta.of(tensor).span
        own = np.frombuffer(memory.from_address(tensor.data_ptr()), np.uint8)
        return any(np.may_share_memory(own, array) for array in arrays)
