"""Holds back Ctrl-C until a call has ended, so that parameters, counts and state move together."""

import _signal  # type: ignore[import-not-found]
import time
from typing import Any

_SIGNALS = _signal.SIGINT, _signal.SIGTERM
# A signal that is sent again after this long is meant for a call that hangs.
_PATIENCE_SECONDS = 1.0


class Uninterrupted:
    """`signal` would spend several microseconds on turning numbers into enumerations."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._held: dict[int, float] = {}
        for number in _SIGNALS:
            if callable(_signal.getsignal(number)):
                try:
                    self._handlers[number] = _signal.signal(number, self)
                except ValueError:
                    # Only the main thread is interrupted.
                    return

    def __call__(self, number: int, frame: Any) -> None:
        if time.monotonic() - self._held.setdefault(number, time.monotonic()) > _PATIENCE_SECONDS:
            del self._held[number]
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
        for number in self._held:
            _signal.raise_signal(number)
