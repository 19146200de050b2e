"""Finds a checkpoint that changes a tensor from outside it, as batch norm does its statistics, or a counter.

PyTorch runs a checkpoint's function again in the backward pass, and so makes that change twice. Programs only
compute values again. So the recording is unwound just before the first such write, and PyTorch takes over.
A module's attributes are compared afterwards, and put back.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record.attributes import Attributes
from anfora.torch._record.generators import default_generators, resetter
from anfora.torch._record.origin import origin
from anfora.torch._record.stand_in import StandIn, real

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

WRITING_CHECKPOINT = "a checkpoint that changes a module or a tensor from outside it"


class _Unwind(BaseException):
    """Its argument is the depth of the checkpoint that it ends. Users' code must not catch it."""


class Checkpoints:
    """Memory has an *age*: its slot, counted on through flushes, or -1 if it is older than the call."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._flushed_slots = recorder, 0
        # The age at which each open checkpoint began, the outermost first.
        self.starts: list[int] = []
        self._attributes: list[Attributes] = []
        # The modules whose calls are under way.
        self.running: list[nn.Module] = []
        # For real tensors that the call has made, by their storage's address.
        self._ages: dict[int, int] = {}

    def run(self, function: Any, recorded: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        """Once a checkpoint has written, all those of its line go the other way from the start."""
        recorder = self._recorder
        lines, line = recorder.cache.writing_checkpoints, origin(lambda _: "")
        if line not in lines:
            with self.unless_it_writes(getattr(function, "__self__", None)) as reset_generators:
                result, first = recorded(), self._attributes[-1]
                if not self._has_changed(first):
                    return result
                # A cache that has been filled stays so, and a counter goes on.
                second = Attributes(first.modules())
                reset_generators()
                result = recorded()
                if not self._has_changed(second):
                    return result
                self.before_write(None)
            lines.add(line)
        # Its writes may go unseen from here on, and a checkpoint around it must repeat them too.
        self.before_write(None)
        return instead()

    def check_attributes(self) -> None:
        """For a call that cannot be recorded twice, any change counts."""
        if self._attributes and self._has_changed(self._attributes[-1]):
            self.before_write(None)

    def _has_changed(self, attributes: Attributes) -> bool:
        """A new tensor does not count, unless the call has read the old one: that is a write."""
        changes = list(attributes.changes())
        if changes and {id(old) for old, _ in changes} & set(
            map(id, self._recorder.pending.borrowed.values())
        ):
            self.before_write(None)
        return not all(isinstance(new, Tensor) for _, new in changes)

    def enter_module(self, module: nn.Module) -> None:
        self.running.append(module)
        for attributes in self._attributes:
            attributes.note(module)

    @contextlib.contextmanager
    def unless_it_writes(self, owner: Any = None) -> Iterator[Callable[[], None]]:
        """Leaves the block early if it does, with modules and generators as they were."""
        recorder, depth = self._recorder, len(self.starts)
        with recorder.outside():
            resets = list(map(resetter, default_generators()))

        def reset_generators() -> None:
            recorder.is_whole = False
            with recorder.outside():
                for reset in resets:
                    reset()

        self.starts.append(self._flushed_slots + recorder.pending.at.slots)
        self._attributes.append(Attributes([*self.running[-1:], *[owner] * isinstance(owner, nn.Module)]))
        try:
            yield reset_generators
        except _Unwind as unwind:
            if unwind.args[0] != depth:
                raise
            reset_generators()
            self._attributes[depth].restore()
        finally:
            del self.starts[depth:], self._attributes[depth:]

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
