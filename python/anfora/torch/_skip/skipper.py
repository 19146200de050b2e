"""Keeps a function's shortcuts, and decides when a call is worth observing for a new one."""

import logging
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from anfora.torch import _private
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder
from anfora.torch._run.cache import Cache
from anfora.torch._skip.invocation import Invocation, record_call
from anfora.torch._skip.repeat import Repeat
from anfora.torch._skip.shortcut import MISSED, Mispredicted, Shortcut, Unskippable
from anfora.torch._state.observer import Observer, is_debugged
from anfora.torch._tape.readings import Readings
from anfora.torch._tape.sizes import Sizes

_MAX_FAMILIES, _MAX_SHORTCUTS = 16, 8
# After this many observations that have come to nothing, the wait for the next one starts to double.
_FREE_TRIES, _MAX_WAIT = 6, 4096
_MAX_SYMBOLIC_FAILURES = 2
_log = logging.getLogger("anfora")


class Family:
    """What is known of the calls of one kind."""

    def __init__(self) -> None:
        # The most recently used first.
        self.shortcuts: list[Shortcut] = []
        self.layouts: list[Any] = []
        self.symbolic_failures = 0

    def varying_axes(self, call: Invocation) -> list[list[bool]] | None:
        """Symbols make a recording slower, so they come only once some size has been seen to vary.

        Then they stand for it, for the batch, and for the axes of ids and masks. The arithmetic on an
        image's sides can take minutes, and is left alone unless they have varied.
        """
        seen = [[shape for shape, _ in layouts] for layouts in self.layouts]
        if all(shapes == seen[0] for shapes in seen):
            return None

        def varies(at: int, axis: int) -> bool:
            x = call.tensors[at]
            has_varied = any(shapes[at][axis] != x.shape[axis] for shapes in seen)
            return has_varied or axis == 0 or (x.ndim == 2 and not x.is_floating_point())

        return [[varies(at, axis) for axis in range(x.ndim)] for at, x in enumerate(call.tensors)]


class Skipper:
    def __init__(self, function: Callable[..., Any], cache: Cache) -> None:
        self._function, self._cache = function, cache
        self._families: dict[Hashable, Family] = {}
        self._wasted = self._misses = self._skips = 0
        # Whether the call is an unusual one, for which a shortcut has failed that serves the others.
        self._is_exception = False
        # The shortcut and the layouts of the last call, if it was skipped.
        self._latest: Any = None
        self.repeat: Repeat | None = None
        # Why the last call that was observed could not be.
        self.reason = ""

    def skip(self, call: Invocation) -> Any:
        """The call's result, or `MISSED`."""
        latest, self._latest, self._is_exception = self._latest, None, False
        shortcuts = family.shortcuts if (family := self._families.get(call.kind)) else []
        for at, shortcut in enumerate(shortcuts):
            bindings = shortcut.bind(call.layouts)
            if bindings is None or (tensors := shortcut.tensors_for(call.tensors)) is None:
                continue
            try:
                result = shortcut.run(tensors, bindings)
            except Mispredicted as why:
                if not why.is_lasting:
                    self._is_exception = True
                    return MISSED
                del shortcuts[at]
                # It has cost a whole run.
                self._wasted += 2
                return MISSED
            shortcuts.insert(0, shortcuts.pop(at))
            self._count(shortcut, 1)
            self._latest = shortcut, call.layouts
            if latest == self._latest and Repeat.serves(call, shortcut):
                self.repeat = Repeat(call, shortcut, bindings, self._cache)
            return result
        return MISSED

    def _count(self, shortcut: Shortcut, uses: int) -> None:
        """Its first use may be the very call that it was made for."""
        earned = sum(shortcut.uses < mark <= shortcut.uses + uses for mark in (2, 8, 64))
        self._wasted, self._skips = max(self._wasted - earned, 0), self._skips + uses
        shortcut.uses += uses

    def end_repeat(self) -> None:
        if self.repeat:
            self._count(self._latest[0], self.repeat.uses)
            self._latest = self.repeat = None

    @property
    def skips(self) -> int:
        return self._skips + (self.repeat.uses if self.repeat else 0)

    @property
    def _wait(self) -> int:
        return min(1 << max(self._wasted - _FREE_TRIES, 0), _MAX_WAIT)

    def rests(self) -> bool:
        """Counts a call that can be neither skipped nor observed, whatever its arguments."""
        rests = self._misses + 1 < self._wait and not any(x.shortcuts for x in self._families.values())
        self._misses += rests
        return rests

    def note_miss(self, call: Invocation) -> Family | None:
        """Gives the call's family if the call is to be observed. The first of a family never is."""
        self._misses += 1
        if call.kind is None or self._is_exception:
            return None
        family = self._families[call.kind] = self._families.pop(call.kind, Family())
        if len(self._families) > _MAX_FAMILIES:
            del self._families[next(iter(self._families))]
        is_new = not family.layouts
        if call.layouts not in family.layouts:
            family.layouts = [*family.layouts[:_MAX_SHORTCUTS], call.layouts]
        # A debugger must see every call.
        if is_new or is_debugged() or self._misses < self._wait:
            return None
        self._wasted, self._misses = self._wasted + 1, 0
        return family

    def observe(self, recorder: Recorder, call: Invocation, family: Family, is_atomic: bool) -> Any:
        """Records a real call, and makes a shortcut of it if it can."""

        def doubt(value: Any) -> None:
            if observer.is_on:
                observer.is_on, self.reason = False, _unknown(recorder, value)

        observer = recorder.observer = Observer(doubt)
        counted = self._cache.counted
        before = counted.latest.counts if counted.latest else None
        state, result = (
            _private.GlobalStateGuard(),
            record_call(recorder, self._function, call.args, call.kwargs, is_atomic),
        )
        try:
            if observer.is_on and not observer.changes and counted.latest:
                # What this call has read leads a dry run along the same path.
                axes, counts = family.varying_axes(call), recorder.readings.counts
                has_lengths = counts and (counts != before or not recorder.is_whole)
                if (axes or has_lengths) and self._capture(call, family, axes, recorder.readings):
                    return result
            if observer.is_on:
                self._add(family, recorder, call, call, result, state)
        except BaseException:
            recorder.abandon()
            raise
        finally:
            recorder.observer = None
        return result

    def generalise(self, call: Invocation, family: Family) -> bool:
        """Tries for a shortcut that serves other sizes too. One with sizes from data needs a real run."""
        axes = None if self._cache.counted.latest else family.varying_axes(call)
        return bool(axes) and self._capture(call, family, axes, None)

    def _capture(self, call: Invocation, family: Family, axes: Any, earlier: Readings | None) -> bool:
        """By a dry run that leaves no trace."""
        if family.symbolic_failures >= _MAX_SYMBOLIC_FAILURES or not self._cache.may_compile(0):
            return False

        def doubt(value: Any) -> None:
            raise Unrecordable(_unknown(recorder, value))

        sizes = Sizes(axes or [[False] * x.ndim for x in call.tensors])
        recorder, state = Recorder(self._cache, is_dry=True, sizes=sizes), _private.GlobalStateGuard()
        recorder.observer, recorder.earlier, is_made = Observer(doubt), earlier, False
        devices = {x.device.index for x in call.tensors if x.is_cuda}
        with (
            torch.random.fork_rng(devices),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            sizes.for_any_size(bool(earlier and earlier.counts)),
        ):
            try:
                given = call.with_stand_ins(recorder)
                result = record_call(recorder, self._function, given.args, given.kwargs)
                is_made = self._add(family, recorder, call, given, result, state)
                del result
            except (Exception, Unrecordable):
                _log.debug("the sizes of %r cannot be symbolic", self._function, exc_info=True)
            finally:
                recorder.observer.take_back()
                recorder.abandon()
        family.symbolic_failures += not is_made
        return is_made

    def _add(
        self, family: Family, recorder: Recorder, call: Invocation, given: Invocation, result: Any, state: Any
    ) -> bool:
        places = recorder.observer.places
        try:
            for holder, key, *_ in recorder.observer.changes:
                what = f"`{key}`, at {places[key]}" if key in places else f"a {type(holder).__name__}"
                raise Unskippable(f"it changes {what}")
            if not given.is_unchanged():
                raise Unskippable("it changes its arguments")
            shortcut = Shortcut(recorder, call, result, state)
        except Unskippable as why:
            _log.debug("%r cannot be skipped, as %s", self._function, why)
            self.reason = str(why)
            return False
        # One with the same plan is out of date, and would keep the tensors that have been replaced.
        others = [other for other in family.shortcuts if other.plan is not shortcut.plan]
        family.shortcuts[:], self.reason = [shortcut, *others[: _MAX_SHORTCUTS - 1]], ""
        return True


def _unknown(recorder: Recorder, value: Any) -> str:
    is_named = isinstance(value, type | types.BuiltinFunctionType)
    name = value.__qualname__ if is_named else f"a {type(value).__name__}"
    return f"it can reach {name}, whose state is hidden, at {recorder.origin()}"
