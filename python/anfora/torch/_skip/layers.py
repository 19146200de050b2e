"""Skips the Python of a model's forward pass inside a call whose own Python has to run."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anfora.torch import _private
from anfora.torch._record.actions import Expectation, Key, draw_keys
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.leap import Leap
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.segment import Run
from anfora.torch._skip.nested import Flattened, unflatten
from anfora.torch._skip.shortcut import MISSED, Unskippable, require, require_strides
from anfora.torch._state.observer import Observer, is_debugged

_MAX_WAIT, _MAX_SITES = 4096, 4


class _Stretch:
    """The calls that a module has added to the tape, with guards that it would add the same again."""

    def __init__(self, recorder: Recorder, flat: Flattened, slots: list[int]) -> None:
        """Notes how things stand before the module runs."""
        pending = recorder.pending
        self.outline, self.slots, self.uses = flat.outline, slots, 0
        self._start, self._state = pending.at, _private.GlobalStateGuard()
        self._counts = len(recorder.actions), len(pending.run.numbers), _untouched(recorder)

    def finish(self, recorder: Recorder, observer: Observer, flat: Flattened, result: Any) -> None:
        pending, snapshot, first = recorder.pending, observer.snapshot, self._start.slots
        actions, numbers, untouched = self._counts
        # They hold this call's `Pending`, and so its batch, gradients and optimizer.
        del self._counts
        require(observer.is_on and not observer.changes and self._state.check())
        require(recorder.is_whole and _untouched(recorder) == untouched)
        self._keys = [action.position for action in recorder.actions[actions:] if isinstance(action, Key)]
        self._reads = [action for action in recorder.actions[actions:] if isinstance(action, Expectation)]
        require(len(self._keys) + len(self._reads) == len(recorder.actions) - actions)
        require(all(read.peek.is_cheap for read in self._reads))

        require_strides(snapshot.tensors)
        self._leap = leap = Leap(pending, self._start, numbers, snapshot.tensors)
        require(all(snapshot.knows(x) or id(x) in recorder.constants for x in leap.borrowed.values()))
        require(leap.operands.issubset(self.slots))
        self._guards = snapshot.guards()

        returned = Flattened(result, opens=lambda value: not snapshot.knows(value))
        require(all(map(snapshot.knows, returned.kept)))
        places = {id(x): at for at, x in enumerate(flat.tensors)}
        made = {x._slot: x for x in returned.tensors if isinstance(x, StandIn) and id(x) not in places}
        places |= {id(x): at for at, x in enumerate(made.values(), len(flat.tensors))}
        require(
            all(id(x) in places for x in returned.tensors) and all(len(vars(x)) == 2 for x in made.values())
        )
        gc.collect(0)
        require({slot for slot in pending.live() if slot >= first} == made.keys())
        self._made = [(slot, pending.tape.metas[slot]) for slot in made]
        self._result = returned.outline, [places[id(x)] for x in returned.tensors]

    def holds(self, recorder: Recorder) -> bool:
        is_same = self._guards.hold() and self._state.check() and self._leap.fits(recorder.pending)
        return is_same and all(self._reads_the_same(recorder, read) for read in self._reads)

    def _reads_the_same(self, recorder: Recorder, read: Expectation) -> bool:
        pending, runner = recorder.pending, read.peek.runner
        with recorder.outside():
            values = {**pending.values({}), **self._leap.borrowed}
            if any(pending.writers_of(values[slot]) for slot in runner.tape.borrowed):
                return False
            run = Run(pending.run.numbers + self._leap.numbers)
            Interpreter(recorder.cache, runner.tape, run, is_pure=True).run(values, runner.live)
            return bool(values[runner.live[0]].item() == read.value)

    def add(self, recorder: Recorder, arguments: list[Tensor]) -> Any:
        pending, (outline, places) = recorder.pending, self._result
        self._leap.take(pending)
        recorder.is_whole = False
        if self._keys:
            with _private.DisableTorchDispatch():
                for position, key in zip(self._keys, draw_keys(len(self._keys), recorder.cache), strict=True):
                    pending.run.numbers[position] = key
        self.uses += 1
        tensors = [*arguments, *(recorder.new(slot, meta) for slot, meta in self._made)]
        return unflatten(outline, map(tensors.__getitem__, places))


def _untouched(recorder: Recorder) -> Any:
    """What a stretch cannot repeat."""
    pending = recorder.pending
    return pending, pending.gradient_uses, len(pending.run.customs), len(pending.truths), len(pending.undo)


class _Site:
    """One module at one place in the tree of calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._misses, self._wait = module, 0, 1
        self.stretch: _Stretch | None = None

    def skip(self, recorder: Recorder, flat: Flattened, slots: list[int]) -> Any:
        stretch = self.stretch
        is_same = (
            stretch and (stretch.slots, stretch.outline) == (slots, flat.outline) and stretch.holds(recorder)
        )
        return stretch.add(recorder, flat.tensors) if stretch and is_same else MISSED

    def is_due(self) -> bool:
        """The wait for an observation doubles for as long as they come to nothing."""
        self._misses += 1
        if self.stretch and self.stretch.uses > self._wait:
            self.stretch.uses, self._wait = 0, 1
        if self._misses <= self._wait or is_debugged():
            return False
        self._misses, self._wait = 0, min(2 * self._wait, _MAX_WAIT)
        return True


def call_module(
    recorder: Recorder, function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands for `Module._call_impl`. The layers inside a module are left to run."""
    if recorder.is_in_module or recorder.is_eager:
        return recorder.relay(function, module, *args, **kwargs)
    recorder.is_in_module = True
    try:
        with recorder.lock, _private.DisableTorchFunction():
            flat, slots = _borrowed(recorder, args, kwargs)
            site = None
            if slots is not None and not recorder.observer and not _has_other_modes():
                site = _site_of(recorder, module)
                if (result := site.skip(recorder, flat, slots)) is not MISSED:
                    return result
        if site is None or slots is None or not site.is_due():
            return recorder.relay(function, module, *args, **kwargs)
        return _observe(recorder, site, flat, slots, function, args, kwargs)
    finally:
        recorder.is_in_module = False
        torch.clear_autocast_cache()


def _site_of(recorder: Recorder, module: nn.Module) -> _Site:
    sites: list[_Site] = recorder.pending.at.memo.setdefault("sites", [])
    for site in sites:
        if site.module is module:
            return site
    # Some code makes a new module at each call.
    sites[:] = [_Site(module), *sites[: _MAX_SITES - 1]]
    return sites[0]


def _has_other_modes() -> bool:
    return bool(_private.len_torch_function_stack() + _private.len_torch_dispatch_stack() > 2)


def _borrowed(recorder: Recorder, args: Any, kwargs: Any) -> tuple[Flattened, list[int] | None]:
    """This happens whether or not the module is skipped, so that the tape is the same."""
    torch.clear_autocast_cache()
    recorder.check_detached()
    flat = Flattened((*args, kwargs or None))
    try:
        slots = list(map(recorder.slot, flat.tensors))
    except Foreign:
        return flat, None
    return flat, slots if _are_plain(flat.tensors) else None


def _are_plain(tensors: list[Tensor]) -> bool:
    return all(len(vars(x)) == 2 * isinstance(x, StandIn) for x in tensors)


def _observe(
    recorder: Recorder, site: _Site, flat: Flattened, slots: list[int], function: Any, args: Any, kwargs: Any
) -> Any:
    def doubt(_: Any) -> None:
        observer.is_on = False

    observer, was_whole, site.stretch = Observer(doubt), recorder.is_whole, None
    with _private.DisableTorchFunction():
        stretch, recorder.is_whole = _Stretch(recorder, flat, slots), True
    with observer.watching():
        with _private.DisableTorchFunction():
            observer.visit(site.module, *flat.kept, *flat.classes)
        result = recorder.relay(function, site.module, *args, **kwargs)
    with recorder.lock, _private.DisableTorchFunction(), contextlib.suppress(Unskippable):
        now = Flattened((*args, kwargs or None))
        require(now.outline == flat.outline and [*map(id, now.tensors)] == [*map(id, flat.tensors)])
        require(
            _are_plain(flat.tensors) and recorder.is_whole and [*map(recorder.slot, flat.tensors)] == slots
        )
        stretch.finish(recorder, observer, flat, result)
        site.stretch = stretch
    recorder.is_whole &= was_whole
    return result
