"""Watches Python run, and has the snapshot take in what each line could reach, before it does."""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import torch

from anfora.torch._state.copies import Change
from anfora.torch._state.lines import Line, lines_of
from anfora.torch._state.purity import MODULE_REGISTRY, SYMBOLIC, UNSEEN_MODULES
from anfora.torch._state.snapshot import Snapshot

F = TypeVar("F", bound=Callable[..., Any])

PYTORCH = os.path.dirname(torch.__file__) + os.sep
# The `id` of the code of each method that these classes define themselves.
_SYMBOLIC = {
    id(method.__code__)
    for kind in SYMBOLIC
    for method in (getattr(member, "fget", member) for member in vars(kind).values())
    if isinstance(method, FunctionType) and method.__globals__["__name__"] == kind.__module__
}
_RELAYS: list[CodeType] = []
# C++ looks these up.
_IMPLICIT = ("forward", "backward", "setup_context", "vjp")
# What C calls in these packages has no state but its globals.
_TRUSTED = {"torch", "numpy", *sys.stdlib_module_names}
# Builtins are replaced, so one thread is observed at a time.
_lock = threading.RLock()


def relays(function: F) -> F:
    """Marks a function of Anfora's own whose callees are the user's code again."""
    _RELAYS.append(function.__code__)
    return function


def is_debugged() -> bool:
    """Whether a tracer is set that an observer would displace."""
    return not isinstance(sys.gettrace(), Observer | None)


def _is_relay(frame: FrameType) -> bool:
    is_registry = frame.f_globals.get("__name__") == MODULE_REGISTRY
    return frame.f_code in _RELAYS or (is_registry and frame.f_code.co_name.startswith("patched_"))


class Observer:
    """`doubt` hears of each object whose state cannot be known. It may raise, and so end the call.

    What runs in the `unseen` modules, and all that it calls, is passed over.
    """

    def __init__(self, doubt: Callable[[Any], None], unseen: tuple[str, ...] = ()) -> None:
        self._doubt, self._unseen = doubt, UNSEEN_MODULES + unseen
        self.snapshot = Snapshot(doubt)
        # PyTorch's guard on its global state leaves this setting out.
        self.snapshot.visit([torch.is_anomaly_enabled], _IMPLICIT)
        # Where each name first came up, outside PyTorch's own code if it has.
        self.places: dict[str, str] = {}
        self.is_on = True
        self.changes: list[Change] = []
        # While it watches, those that began before it and itself: a thread has one tracer for them all.
        self._chain: list[Observer] = []
        self._seen: set[tuple[int, int | None, int]] = set()
        self._codes: dict[int, tuple[CodeType, dict[int | None, Line]]] = {}

    def visit(self, *values: Any) -> None:
        if self.is_on:
            self.snapshot.visit(values)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        names = ("getattr", "hasattr", "setattr", "delattr", "vars")
        with _lock:
            originals, tracer = {name: vars(builtins)[name] for name in names}, sys.gettrace()
            self._chain = [*(tracer._chain if isinstance(tracer, Observer) else ()), self]
            namespace = vars(builtins)
            namespace.update({name: _noting(original) for name, original in originals.items()})
            sys.settrace(self)
            try:
                yield
            finally:
                sys.settrace(None)
                self.changes = self.snapshot.copies.changes() if self.is_on else []
                namespace.update(originals)
                self._chain = []
                sys.settrace(tracer)

    def take_back(self) -> None:
        """Undoes what the code has changed."""
        self.snapshot.copies.restore(self.changes)
        self.changes = []

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        module, caller = str(frame.f_globals.get("__name__")), frame.f_back
        if module.startswith(UNSEEN_MODULES) or caller is None or id(frame.f_code) in _SYMBOLIC:
            return None
        while caller.f_code is _NOTING and caller.f_back:
            caller = caller.f_back
        around = self._chain if _is_relay(caller) else _watchers(caller)
        if not (observers := [x for x in around if x.is_on and not module.startswith(x._unseen)]):
            return None
        for observer in observers:
            # Such a function has come out of a table in C, with a closure or a `self` that is not guarded.
            if not (observer.snapshot.has_code(frame.f_code) or module.partition(".")[0] in _TRUSTED):
                observer._doubt(frame)
            observer._note(frame, None)
        return _Lines(observers)

    def _note(self, frame: FrameType, number: int | None) -> None:
        code, snapshot = frame.f_code, self.snapshot
        if (key := (id(code), number, id(frame.f_globals))) in self._seen:
            return
        _, lines = self._codes.get(id(code)) or self._codes.setdefault(
            id(code), (code, lines_of(code, code.co_filename))
        )
        line = lines.get(number) or Line()
        for name in line.names.union(*line.globals):
            if self.places.get(name, PYTORCH).startswith(PYTORCH):
                self.places[name] = f"{code.co_filename}:{number}"
        if line.is_blind:
            self._doubt(frame)
        snapshot.visit_line(line, frame.f_globals, frame.f_builtins)
        for name in line.opened:
            snapshot.open(frame.f_locals.get(name))
        if not line.opened:
            self._seen.add(key)


class _Lines:
    """The tracer of one frame."""

    def __init__(self, observers: list[Observer]) -> None:
        self.observers = observers

    def __call__(self, frame: FrameType, event: str, _: Any) -> "_Lines":
        for observer in _watchers(frame) if event == "line" else ():
            observer._note(frame, frame.f_lineno)
        return self


def _watchers(frame: FrameType) -> list[Observer]:
    observers = frame.f_trace.observers if type(frame.f_trace) is _Lines else ()
    return [x for x in observers if x.is_on and x._chain]


def _noting(original: Any) -> Any:
    """Wraps a builtin that reaches attributes by a name in a string, or with none."""

    def noting(*args: Any) -> Any:
        frame = sys._getframe(1)
        for observer in _watchers(frame) if sys.gettrace() else ():
            if len(args) > 1 and not (type(args[1]) is str and args[1] == "__dict__"):
                observer.snapshot.visit(names=args[1:2] if isinstance(args[1], str) else ())
            else:
                observer.snapshot.open(args[0]) if args else observer._doubt(original)
        return original(*args) if args else frame.f_locals

    return noting


_NOTING = _noting(getattr).__code__
