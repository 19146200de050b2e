"""Finds a checkpoint that changes something from outside it: batch norm's statistics, a counter or a list.

PyTorch runs a checkpoint's function again in the backward pass, and so makes that change twice. Programs only
compute values again. So the recording is unwound just before the first such write, and PyTorch takes over.
Python's objects are compared afterwards, and put back.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record.origin import origin
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._state.effects import Effects
from anfora.torch._state.generators import default_generators, resetter

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

WRITING_CHECKPOINT = "a checkpoint that changes an object or a tensor from outside it"


class _Unwind(BaseException):
    """Its argument is the depth of the checkpoint that it ends. Users' code must not catch it."""


class Checkpoints:
    """Memory has an *age*: its slot, counted on through flushes, or -1 if it is older than the call."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._flushed_slots = recorder, 0
        # The age at which each open checkpoint began, the outermost first.
        self.starts: list[int] = []
        self._effects: list[Effects] = []
        # For real tensors that the call has made, by their storage's address.
        self._ages: dict[int, int] = {}

    def run(self, call: Iterable[Any], recorded: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        """`call` is the function and its arguments. After one has written, its line goes the other way."""
        recorder = self._recorder
        lines, line = recorder.cache.writing_checkpoints, origin(lambda _: "")
        if line not in lines:
            with self.unless_it_writes() as reset_generators:
                self.note(*call)
                result, first = recorded(), self._effects[-1]
                if not self._has_changed(first):
                    return result
                # A cache that has been filled stays so, and a counter goes on.
                reset_generators()
                self._note([second := Effects()], first.noted())
                result = recorded()
                if not self._has_changed(second):
                    return result
                self.before_write(None)
            lines.add(line)
        # Its writes may go unseen from here on, and a checkpoint around it must repeat them too.
        self.before_write(None)
        return instead()

    def check_effects(self) -> None:
        """For a call that cannot be recorded twice, any change counts."""
        if self._effects and self._has_changed(self._effects[-1]):
            self.before_write(None)

    def _has_changed(self, effects: Effects) -> bool:
        """A new tensor does not count, unless the call has read the old one: that is a write."""
        with self._recorder.outside():
            changes = effects.changes()
        if changes and {id(x.old) for x in changes} & set(map(id, self._recorder.pending.borrowed.values())):
            self.before_write(None)
        return not all(isinstance(x.new, Tensor) for x in changes)

    def note(self, *values: Any) -> None:
        """Takes a function or a module before it is called, and any arguments."""
        if self._effects:
            self._note(self._effects, values)

    def _note(self, each: list[Effects], values: Iterable[Any]) -> None:
        with self._recorder.outside():
            for effects, value in itertools.product(each, values):
                effects.note(value)
        if each[-1].is_blind:
            self.before_write(None)

    @contextlib.contextmanager
    def unless_it_writes(self) -> Iterator[Callable[[], None]]:
        """Leaves the block early if it does, with objects and generators as they were."""
        recorder, depth = self._recorder, len(self.starts)
        with recorder.outside():
            resets = list(map(resetter, default_generators()))

        def reset_generators() -> None:
            recorder.is_whole = False
            with recorder.outside():
                for reset in resets:
                    reset()

        self.starts.append(self._flushed_slots + recorder.pending.at.slots)
        self._effects.append(Effects())
        try:
            yield reset_generators
        except _Unwind as unwind:
            if unwind.args[0] != depth:
                raise
            with recorder.outside():
                self._effects[depth].restore()
            reset_generators()
        finally:
            del self.starts[depth:], self._effects[depth:]

    def before_write(self, target: Tensor | int | None) -> None:
        """Takes a tensor, the slot that owns its memory, or None for any that is older than the call."""
        recorder, hooks = self._recorder, _private.saved_tensor_hooks(True)
        if recorder.cache.writes_state and not (self.starts or hooks):
            return
        age = -1 if target is None else self._age(target)
        recorder.cache.writes_state |= age < 0
        for depth, start in enumerate(self.starts):
            if age < start:
                raise _Unwind(depth)
        # The composable kind begins and ends in a module's hooks, so it has no call to make again.
        if age < 0 and hooks and torch.is_grad_enabled() and _is_checkpoints(hooks[0]):
            raise Error(
                f"{recorder.origin()}: {WRITING_CHECKPOINT} must be a call of `torch.utils.checkpoint`"
            )

    def _age(self, target: Tensor | int) -> int:
        pending = self._recorder.pending
        if isinstance(target, StandIn) and target._owner and target._owner.checkpoints is self:
            target = self._storage(target._slot)
        if isinstance(target, int) and target not in pending.borrowed:
            return self._flushed_slots + target
        return self._ages.get(_address(pending.borrowed[target] if isinstance(target, int) else target), -1)

    def _storage(self, slot: int) -> int:
        return self._recorder.pending.ask(("storage", slot), lambda tape: tape.storages[slot])

    def note_flush(self, made: dict[int, Any]) -> None:
        """Takes the stand-ins that have just become real, by their slots."""
        pending = self._recorder.pending
        for slot, tensor in made.items():
            if (storage := self._storage(slot)) not in pending.borrowed:
                self._ages[_address(tensor)] = self._flushed_slots + storage
        self._flushed_slots += pending.at.slots

    def note_results(self, results: Iterable[Tensor], arguments: Iterable[Tensor]) -> None:
        """Those of an operator that PyTorch has run."""
        new = set(map(_address, results)).difference(map(_address, arguments))
        self._ages |= dict.fromkeys(new - {0}, self._flushed_slots)


def _is_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__module__", "") == checkpoint.__name__


def _address(tensor: Tensor) -> int:
    with _private.DisableTorchFunction():
        return _private.storage_address(real(tensor)) if _private.has_storage(tensor) else 0
