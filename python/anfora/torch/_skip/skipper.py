"""Keeps a function's shortcuts, and decides when a call is worth observing for a new one."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from anfora.torch._skip.nested import Flattened
from anfora.torch._skip.shortcut import Mispredicted, Shortcut

MISSED: Any = object()
_MAX_KINDS, _MAX_SHORTCUTS = 16, 8
# After this many observations that have come to nothing, the wait for the next one starts to double.
_FREE_TRIES, _MAX_WAIT = 6, 4096
_MAX_SYMBOLIC_FAILURES = 2


class Call:
    """The arguments of one call. A shortcut serves calls of one kind."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.flat = Flattened((args, kwargs) if kwargs else args)
        self.tensors = tensors = self.flat.tensors
        self.kind: Hashable = None
        self.layouts: Any = None
        for x in tensors:
            if (
                (type(x) is not Tensor and type(x) is not nn.Parameter)
                or x.__dict__
                or x.layout is not torch.strided
                or x.is_nested
            ):
                return
        if len(tensors) < 2 or len(set(map(id, tensors))) == len(tensors):
            types = [
                (type(x), x.dtype, x.device, x.ndim, x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg())
                for x in tensors
            ]
            self.kind = (
                self.flat.outline,
                bool(kwargs),
                torch._C._len_torch_function_stack(),
                torch.is_inference_mode_enabled(),
                *types,
            )
            self.layouts = tuple([(x.shape, None if x.is_contiguous() else x.stride()) for x in tensors])

    def is_unchanged(self) -> bool:
        now = Flattened((self.args, self.kwargs) if self.kwargs else self.args)
        return now.outline == self.flat.outline and all(
            a is b and vars(a).keys() <= {"_slot", "_owner"}
            for a, b in zip(now.tensors, self.tensors, strict=True)
        )


class Kind:
    def __init__(self) -> None:
        # The most recently used first.
        self.shortcuts: list[Shortcut] = []
        self.layouts: list[Any] = []
        self.symbolic_failures = 0

    def add(self, shortcut: Shortcut) -> None:
        self.shortcuts[:] = [shortcut, *self.shortcuts[: _MAX_SHORTCUTS - 1]]

    def varying_axes(self, call: Call) -> list[list[bool]] | None:
        """Symbols make a recording slower, so they come only once some size has been seen to vary.

        Then they stand for it, for the batch, and for the axes of ids and masks. The arithmetic on an
        image's sides can take minutes, and is left alone unless they have varied.
        """
        seen = [[shape for shape, _ in layouts] for layouts in self.layouts]
        if self.symbolic_failures >= _MAX_SYMBOLIC_FAILURES or all(shapes == seen[0] for shapes in seen):
            return None

        def varies(at: int, axis: int) -> bool:
            x = call.tensors[at]
            has_varied = any(shapes[at][axis] != x.shape[axis] for shapes in seen)
            return has_varied or axis == 0 or (x.ndim == 2 and not x.is_floating_point())

        return [[varies(at, axis) for axis in range(x.ndim)] for at, x in enumerate(call.tensors)]


class Skipper:
    def __init__(self) -> None:
        self._kinds: dict[Hashable, Kind] = {}
        self._wasted = self._misses = 0
        # How many calls have been skipped.
        self.skips = 0
        # Why the last call that was observed could not be.
        self.reason = ""

    def skip(self, call: Call) -> Any:
        """The call's result, or `MISSED`."""
        if not (kind := self._kinds.get(call.kind)):
            return MISSED
        for at, shortcut in enumerate(shortcuts := kind.shortcuts):
            if (bindings := shortcut.bind(call.layouts)) is None or (
                tensors := shortcut.tensors_for(call.tensors)
            ) is None:
                continue
            try:
                result = shortcut.run(tensors, len(call.tensors), bindings)
            except Mispredicted:
                del shortcuts[at]
                # It has cost a whole run.
                self._wasted += 2
                return MISSED
            if at:
                shortcuts.insert(0, shortcuts.pop(at))
            # Its first use may be the very call that it was made for.
            shortcut.uses += 1
            self._wasted -= shortcut.uses in (2, 8, 64) and self._wasted > 0
            self.skips += 1
            return result
        return MISSED

    def note_miss(self, call: Call) -> Kind | None:
        """Gives the call's kind if the call is to be observed. The first of a kind never is."""
        self._misses += 1
        if call.kind is None:
            return None
        kind = self._kinds[call.kind] = self._kinds.pop(call.kind, None) or Kind()
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        is_new = not kind.layouts
        if call.layouts not in kind.layouts:
            kind.layouts = [*kind.layouts[:_MAX_SHORTCUTS], call.layouts]
        # A debugger must see every call.
        if is_new or sys.gettrace() or self._misses < min(2 ** max(self._wasted - _FREE_TRIES, 0), _MAX_WAIT):
            return None
        self._wasted, self._misses = self._wasted + 1, 0
        return kind
