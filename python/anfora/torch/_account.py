"""What a script has compiled, what it has left to PyTorch, and where its time has gone."""

import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from anfora.torch._compiled import Compiled
from anfora.torch._entry import call_closure
from anfora.torch._record.learn import learn
from anfora.torch._record.recorder import Recorder
from anfora.torch._run.differentiable import Differentiable, _Node
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.memory import Fitted
from anfora.torch._run.program import Program
from anfora.torch._run.runner import Runner
from anfora.torch._skip.skipper import Skipper

_SAMPLE_SECONDS = 0.01
_MAX_LINES = 12
_REST = "the rest of the script"
# The innermost of these functions on the stack tells what a moment is spent on.
_WORK: dict[str, list[Callable[..., Any]]] = {
    "compiled programs": [Program.run],
    "compiling": [
        *(learn, Skipper.observe, Skipper.generalise, Runner._compile, Program.plan, Fitted.plan),
        *(Differentiable.split, Differentiable.gradient, Differentiable.plain),
    ],
    "Python in compiled calls": [Compiled.__call__, _Node.backward],
    "PyTorch in compiled calls": [Recorder.help, Interpreter.run, Compiled._decline],
    _REST: [call_closure],
}
_KINDS = {function.__code__: kind for kind, functions in _WORK.items() for function in functions}


def _kind_of(frame: FrameType | None) -> str:
    while frame and frame.f_code not in _KINDS:
        frame = frame.f_back
    return _KINDS[frame.f_code] if frame else _REST


class Account:
    """It samples the stack of the thread that enters it, so compiled calls take no longer."""

    def __init__(self) -> None:
        self._seconds, self._has_ended = dict.fromkeys(_WORK, 0.0), threading.Event()
        # By name, as a model's layers may be compiled one by one.
        self._counts: dict[str, Counter[str]] = {}
        self._notes: dict[str, dict[str, None]] = {}

    def __enter__(self) -> "Account":
        # It must not keep a model alive, and so hears of each one's end.
        Compiled.__del__ = lambda compiled: self._add(compiled)  # type: ignore[attr-defined]
        self._sampler = threading.Thread(target=self._sample, args=(threading.get_ident(),), daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._sampler.join()
        alive = [x for x in gc.get_objects() if issubclass(type(x), Compiled)]
        del Compiled.__del__  # type: ignore[attr-defined]
        for compiled in alive:
            self._add(compiled)

    def _sample(self, thread: int) -> None:
        last = time.monotonic()
        while not self._has_ended.wait(_SAMPLE_SECONDS):
            before, last = last, time.monotonic()
            self._seconds[_kind_of(sys._current_frames().get(thread))] += last - before

    def _add(self, compiled: Compiled) -> None:
        if not hasattr(compiled, "_skipper"):
            return
        cache, skipper = compiled._cache, compiled._skipper
        counts = self._counts.setdefault(cache.name, Counter())
        counts.update(calls=cache.calls, captures=cache.captures, skips=skipper.skips)
        notes = [f"in PyTorch: {what}, at {origin}" for origin, what in cache.slow]
        notes += [f"in PyTorch: {what}" for what in cache.declined]
        notes += [f"Python runs, as {skipper.reason}"] * bool(skipper.reason and not cache.declined)
        notes += ["values are computed twice, for want of memory"] * cache.is_short
        self._notes.setdefault(cache.name, {}).update(dict.fromkeys(notes))

    def __str__(self) -> str:
        lines = [f"anfora: {sum(self._seconds.values()):.1f} s in all"]
        lines += [f"{seconds:9.1f} s  {kind}" for kind, seconds in self._seconds.items()]
        called = {name: counts for name, counts in self._counts.items() if counts["calls"]}
        for name, counts in called.items():
            lines.append(
                "{}: {calls} calls, {captures} compiled, {skips} without Python".format(name, **counts)
            )
            notes = list(self._notes[name])
            lines += [f"    {note}" for note in notes[:_MAX_LINES]]
            lines += [f"    and {len(notes) - _MAX_LINES} more"] * (len(notes) > _MAX_LINES)
        if not called:
            lines.append("Nothing compiled was called. Give the model to `anfora.torch.compile` first.")
        return "\n".join(lines)
