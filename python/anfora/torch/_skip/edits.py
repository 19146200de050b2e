"""Lets a module be skipped that adds to a dictionary and gives it back, as in sentence-transformers."""

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

from anfora.torch._record.recorder import active


class Edit(NamedTuple):
    """The result is this argument, once it has these entries."""

    position: int
    entries: dict[Any, Any]

    def applied(self, args: tuple[Any, ...]) -> Any:
        _refill(_entries_of(args[self.position]), self.entries)
        return args[self.position]


def _entries_of(value: Any) -> Any:
    return value.data if isinstance(value, UserDict) else value if type(value) is dict else None


def _refill(entries: dict[Any, Any], others: dict[Any, Any]) -> None:
    entries.clear()
    entries.update(others)


def giving_edits(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an observed call. It leaves such an argument as it was, and gives an `Edit`."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder: Any = active.recorder
        before = {at: dict(entries) for at, x in enumerate(args) if (entries := _entries_of(x)) is not None}
        result = recorder.relay(function, *args, **kwargs)
        for at in (at for at in before if args[at] is result):
            # If the module can reach it in another way too, it may not have meant its argument.
            if not recorder.observer.snapshot.knows(entries := _entries_of(result)):
                edit = Edit(at, dict(entries))
                _refill(entries, before[at])
                return edit
        return result

    return call
