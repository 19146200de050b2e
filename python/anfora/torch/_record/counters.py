"""An optimizer's `step` tensors, which every update adds one to."""

import ctypes
from operator import attrgetter

import torch
from torch import Tensor

from anfora.torch import _private

_CELLS = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_value_of, _version_of = attrgetter("value"), attrgetter("_version")


class Counters:
    """Counts on the CPU are changed through their memory: an operator costs a tenth of a small step.

    They hold for as long as the tensors keep their addresses.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        def is_cell(tensor: Tensor) -> bool:
            return tensor.is_cpu and tensor.dtype in _CELLS and tensor.numel() == 1

        # Detached views keep the counts' memory alive.
        self._held = [tensor.detach() for tensor in tensors if is_cell(tensor)]
        self._cells = [_CELLS[tensor.dtype].from_address(tensor.data_ptr()) for tensor in self._held]
        self._others = [tensor for tensor in tensors if not is_cell(tensor)]
        self.note()

    def _marks(self) -> list[float]:
        return [*map(_value_of, self._cells), *map(_version_of, self._others)]

    def note(self) -> None:
        self._noted = self._marks()

    def are_as_noted(self) -> bool:
        return self._marks() == self._noted

    def advance(self, count: int) -> None:
        for cell in self._cells:
            cell.value += count
        if self._others:
            _private.foreach_add_(self._others, count)
        self._noted = self._marks()
