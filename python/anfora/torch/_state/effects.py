"""Finds what a call changes in Python, and undoes it."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from anfora.torch._state.copies import Change
from anfora.torch._state.hidden import may_have_effects, resetter, state_of
from anfora.torch._state.observer import PYTORCH, Observer

# A second import, or a second warning from one line, does nothing. Nor may the first be broken off.
_ONCE = ("importlib", "_frozen_importlib", "warnings", "_py_warnings")


class Effects:
    """`stop` is called before a line that could make a change which cannot be undone, and must raise."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        self._resets: list[tuple[Any, Callable[[], Any]]] = []
        self.observer = Observer(self._doubt, _ONCE)

    def _doubt(self, value: Any) -> None:
        if reset := resetter(value):
            self._resets.append((value, reset))
        elif may_have_effects(value):
            self._stop()

    def changes(self) -> list[Change]:
        hidden = [Change(x, "state", state_of(reset), state_of(resetter(x))) for x, reset in self._resets]
        return [x for x in self._edits() + hidden if not _is_equal(x.old, x.new)]

    def shows_gradients(self) -> bool:
        """Whether the call has asked about gradients, or has left a history outside its results.

        A reentrant checkpoint makes its first call without them.
        """
        places = (self.observer.places.get(name, PYTORCH) for name in ("is_grad_enabled", "requires_grad"))
        has_asked = not all(place.startswith(PYTORCH) for place in places)
        return has_asked or any(isinstance(change.new, Tensor) for change in self._edits())

    def restore(self) -> None:
        self.observer.snapshot.copies.restore(self._edits())
        for _, reset in self._resets:
            reset()

    def _edits(self) -> list[Change]:
        return [change for change in self.observer.changes if change.is_edit]


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return _is_equal(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_equal, old, new)))
    return isinstance(old, int | float | str | bytes | set) and old == new
