"""Shows that a long compilation is under way."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 2.0
_log = logging.getLogger("anfora")
# While a call is recorded, `start` is replaced by a function that flushes.
_start_thread = threading.Thread.start


class Progress:
    """A compilation lasts from the first new operator until something runs."""

    def __init__(self, name: str) -> None:
        self._name, self._began, self._is_shown = name, 0.0, False
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        if self._timer is None:
            self._began, self._timer = time.monotonic(), threading.Timer(_QUIET_SECONDS, self._show)
            self._timer.daemon = True
            _start_thread(self._timer)

    @contextlib.contextmanager
    def during(self) -> Iterator[None]:
        """For what may be part of a longer compilation, or come by itself in a backward pass."""
        is_own = self._timer is None
        self.start()
        try:
            yield
        finally:
            if is_own:
                self.stop()

    def _show(self) -> None:
        self._is_shown = True
        _log.warning("anfora: compiling %s ...", self._name)

    def stop(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
            if self._is_shown:
                _log.warning("anfora: compiled %s in %.1f s", self._name, time.monotonic() - self._began)
            self._timer, self._is_shown = None, False
