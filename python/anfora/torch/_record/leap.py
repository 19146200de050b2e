"""Adds to a tape, at once, calls that have followed the same place in the tree before."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from anfora._native import Guards
from anfora.torch import _private
from anfora.torch._record.pending import Pending
from anfora.torch._tape.call import Call, Kind


def guards_on(tensors: Sequence[Tensor]) -> Any:
    """On their classes, types, devices, shapes and strides, and whether they require gradients."""
    sizes: list[Any] = [[*x.shape] for x in tensors]
    strides: list[Any] = [[*x.stride()] for x in tensors]
    return _private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


class Leap:
    """The calls since `start`. `tensors` are the real ones that they may use, besides those they borrow."""

    def __init__(self, pending: Pending, start: Call, numbers: int, tensors: Sequence[Tensor]) -> None:
        self._end, self.numbers = pending.at, pending.run.numbers[numbers:]
        self.borrowed = {slot: x for slot, x in pending.borrowed.items() if slot >= start.slots}
        self._slots = {id(x): slot for slot, x in self.borrowed.items()}
        self._tensors = list({id(x): x for x in [*tensors, *self.borrowed.values()]}.values())
        self._ids, self._tensor_guards = list(map(id, self._tensors)), guards_on(self._tensors)
        self._earlier = [None if key in self._slots else pending.slots.get(key) for key in self._ids]
        self._guards = Guards()
        for tensor in self.borrowed.values():
            if tensor.requires_grad:
                self._guards.attribute(tensor, "is_leaf")
            elif not isinstance(tensor, nn.Parameter):
                self._guards.result(tensor.untyped_storage().resizable)
        plain = filter(_private.has_storage, self._tensors)
        self._trained = [x for x in plain if x.requires_grad or isinstance(x, nn.Parameter)]
        self._holders = self._count_holders()
        calls = list(pending.at.back_to(start.depth))
        self._writes = [x.storages[at] for x in calls if x.kind is Kind.OPERATOR for at in x.rule.writes]
        # The other slots that it reads. Whoever takes it must see that they mean the same.
        self.operands = {slot for x in calls for slot in x.operands if slot < start.slots} - {*self._earlier}
        # NumPy may change such a tensor at any time, so each use must look.
        self._is_possible = pending.exposed.keys().isdisjoint([*self.borrowed, *self._earlier])

    def fits(self, pending: Pending) -> bool:
        return (
            self._is_possible
            and list(map(pending.slots.get, self._ids)) == self._earlier
            and self._tensor_guards.check(*self._tensors)
            and self._guards.hold()
            and pending.exposed.keys().isdisjoint(self._writes)
            and not self._has_new_view(pending)
        )

    def _count_holders(self) -> list[int]:
        return list(map(_private.storage_use_count, map(_private.storage_address, self._trained)))

    def _has_new_view(self, pending: Pending) -> bool:
        if (holders := self._count_holders()) == self._holders:
            return False
        with _private.DisableTorchFunction():
            if any(map(pending.numpy_views.reach, self._trained)):
                return True
        self._holders = holders
        return False

    def take(self, pending: Pending) -> None:
        pending.at = self._end
        pending.borrowed |= self.borrowed
        pending.slots |= self._slots
        pending.unchecked_writes += self._writes
        pending.run.numbers += self.numbers
