"""Watches Python run, and has the snapshot take in what each line could reach, before it does."""

import builtins
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from anfora.torch._record.recorder import Recorder
from anfora.torch._record.tensor_api import TensorApi
from anfora.torch._state.copies import Change
from anfora.torch._state.lines import Line, lines_of
from anfora.torch._state.purity import MODULE_REGISTRY, SYMBOLIC, UNSEEN_MODULES
from anfora.torch._state.snapshot import Snapshot

# The `id` of the code of each method that these classes define themselves.
_SYMBOLIC = {
    id(method.__code__)
    for kind in SYMBOLIC
    for method in (getattr(member, "fget", member) for member in vars(kind).values())
    if isinstance(method, FunctionType) and method.__globals__["__name__"] == kind.__module__
}
_RELAYS = (Recorder.relay.__code__, TensorApi.__torch_function__.__code__)
# C++ looks these up.
_IMPLICIT = ("forward", "backward", "setup_context", "vjp")
# Builtins are replaced, so there is one observer at a time.
lock = threading.RLock()


def _is_relay(frame: FrameType) -> bool:
    """Whether what it calls is the user's code again."""
    is_registry = frame.f_globals.get("__name__") == MODULE_REGISTRY
    return frame.f_code in _RELAYS or (is_registry and frame.f_code.co_name.startswith("patched_"))


class Observer:
    """`doubt` hears of each object whose state cannot be known. It may raise, and so end the call."""

    is_observer = True

    def __init__(self, doubt: Callable[[Any], None]) -> None:
        self._doubt = doubt
        self.snapshot = Snapshot(doubt)
        self.snapshot.visit(names=_IMPLICIT)
        # Where each name first came up.
        self.places: dict[str, str] = {}
        self.is_on = True
        self.changes: list[Change] = []
        self._seen: set[tuple[int, int | None, int]] = set()
        self._codes: dict[int, tuple[CodeType, dict[int | None, Line]]] = {}

    def visit(self, *values: Any) -> None:
        if self.is_on:
            self.snapshot.visit(values)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        names = ("getattr", "hasattr", "setattr", "delattr", "vars")
        with lock:
            originals, tracer = {name: vars(builtins)[name] for name in names}, sys.gettrace()
            namespace = vars(builtins)
            namespace.update({name: self._noting(original) for name, original in originals.items()})
            sys.settrace(self)
            try:
                yield
            finally:
                sys.settrace(None)
                self.changes = self.snapshot.copies.changes() if self.is_on else []
                namespace.update(originals)
                sys.settrace(tracer)

    def take_back(self) -> None:
        """Undoes what the code has changed."""
        self.snapshot.copies.restore(self.changes)
        self.changes = []

    def _noting(self, original: Any) -> Any:
        def noting(*args: Any) -> Any:
            frame = sys._getframe(1)
            if frame.f_trace is not None and self.is_on and id(sys.gettrace()) == id(self):
                if len(args) > 1:
                    self.snapshot.visit(names=args[1:2] if isinstance(args[1], str) else ())
                else:
                    self.snapshot.open(args[0]) if args else self._doubt(original)
            return original(*args) if args else frame.f_locals

        return noting

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        caller = frame.f_back
        is_seen = caller is not None and (caller.f_trace is not None or _is_relay(caller))
        if not (is_seen and self.is_on) or str(frame.f_globals.get("__name__")).startswith(UNSEEN_MODULES):
            return None
        if id(frame.f_code) in _SYMBOLIC:
            return None
        self._note(frame, None)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and self.is_on:
            self._note(frame, frame.f_lineno)
        return self._on_event

    def _note(self, frame: FrameType, number: int | None) -> None:
        code, snapshot = frame.f_code, self.snapshot
        if (key := (id(code), number, id(frame.f_globals))) in self._seen:
            return
        _, lines = self._codes.get(id(code)) or self._codes.setdefault(
            id(code), (code, lines_of(code, code.co_filename))
        )
        line = lines.get(number) or Line()
        for name in line.names.union(path[0] for path in line.globals):
            self.places.setdefault(name, f"{code.co_filename}:{number}")
        if line.is_blind:
            self._doubt(frame)
        snapshot.visit_line(line, frame.f_globals, frame.f_builtins)
        for name in line.opened:
            snapshot.open(frame.f_locals.get(name))
        if not line.opened:
            self._seen.add(key)
