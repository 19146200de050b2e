"""Finds a checkpoint that changes something from outside it: batch norm's statistics, a counter or a list.

PyTorch runs a checkpoint's function again in the backward pass, and so makes that change twice. Programs only
compute values again. So the recording is unwound just before the first such write, and PyTorch takes over.
Python's objects are observed, compared afterwards, and put back.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record.origin import origin
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._state.effects import Effects
from anfora.torch._state.hidden import default_generators, resetter
from anfora.torch._state.observer import is_debugged

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

WRITING_CHECKPOINT = "a checkpoint that changes an object or a tensor from outside it"


class _Unwind(BaseException):
    """Its argument is the depth of the checkpoint that it ends. Users' code must not catch it."""


@dataclass
class _Attempt:
    """What undoes the recording of one checkpoint."""

    generators: list[Callable[[], Any]]
    effects: list[Effects] = field(default_factory=list)
    # Whether it has been ended before a line that prints, or whose effect could not be undone.
    was_stopped: bool = False


class Checkpoints:
    """Memory has an *age*: its slot, counted on through flushes, or -1 if it is older than the call."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._flushed_slots = recorder, 0
        # The age at which each open checkpoint began, the outermost first.
        self.starts: list[int] = []
        # For real tensors that the call has made, by their storage's address.
        self._ages: dict[int, int] = {}

    def run(
        self,
        reached: Any,
        recorded: Callable[[], Any],
        instead: Callable[[], Any],
        is_reentrant: bool = False,
    ) -> Any:
        """`reached` is the function and its arguments. Once one has written, its line goes the other way."""
        recorder = self._recorder
        lines, line = recorder.cache.writing_checkpoints, origin(lambda _: "")
        if line not in lines and not is_debugged():
            with self._unless_it_writes() as attempt:
                # A cache that has been filled stays so, and a counter goes on.
                for _ in range(2):
                    with self._watching(attempt, reached):
                        result = recorded()
                    if is_reentrant and attempt.effects[-1].shows_gradients():
                        break
                    if not self._has_changed(attempt):
                        return result
                    self._reset_generators(attempt)
                self.before_write(None)
            # A line that prints may do so only once.
            if not attempt.was_stopped:
                lines.add(line)
        # Its writes may go unseen from here on, and a checkpoint around it must repeat them too.
        self.before_write(None)
        return instead()

    @contextlib.contextmanager
    def unless_it_changes(self, reached: Any) -> Iterator[None]:
        """For a call that cannot be recorded twice. If it is undone, the cache has `writes_state`."""
        with self._unless_it_writes() as attempt:
            with self._watching(attempt, reached):
                yield
            if self._has_changed(attempt):
                self.before_write(None)

    @contextlib.contextmanager
    def _unless_it_writes(self) -> Iterator[_Attempt]:
        """Leaves the block early if it does, with objects and generators as they were."""
        recorder, depth = self._recorder, len(self.starts)
        with recorder.outside():
            attempt = _Attempt(list(filter(None, map(resetter, default_generators()))))
        self.starts.append(self._flushed_slots + recorder.pending.at.slots)
        try:
            yield attempt
        except _Unwind as unwind:
            with recorder.outside():
                for effects in reversed(attempt.effects):
                    effects.restore()
            if unwind.args[0] != depth:
                raise
            self._reset_generators(attempt)
        finally:
            del self.starts[depth:]

    @contextlib.contextmanager
    def _watching(self, attempt: _Attempt, reached: Any) -> Iterator[None]:
        def stop() -> None:
            attempt.was_stopped = True
            self.before_write(None)

        attempt.effects.append(effects := Effects(stop))
        with self._recorder.outside():
            effects.observer.visit(reached)
        with effects.observer.watching():
            yield

    def _has_changed(self, attempt: _Attempt) -> bool:
        """A new tensor does not count, unless the call has read the old one: that is a write."""
        with self._recorder.outside():
            changes = attempt.effects[-1].changes()
        if changes and {id(x.old) for x in changes} & set(map(id, self._recorder.pending.borrowed.values())):
            self.before_write(None)
        return not all(isinstance(x.new, Tensor) for x in changes)

    def _reset_generators(self, attempt: _Attempt) -> None:
        self._recorder.is_whole = False
        with self._recorder.outside():
            for reset in attempt.generators:
                reset()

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
