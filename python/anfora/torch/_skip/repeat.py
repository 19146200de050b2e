"""The commonest call of all, with as little Python as can be: one like the last, which is one program.

A step's kernels empty the caches, so the layers that serve any call would cost a tenth of a small one.
"""

from typing import Any

from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.actions import draw_keys
from anfora.torch._record.leap import guards_on
from anfora.torch._run.cache import Cache
from anfora.torch._run.program import Bindings, address_of
from anfora.torch._skip.invocation import Invocation, function_modes
from anfora.torch._skip.nested import unflatten
from anfora.torch._skip.shortcut import MISSED, Shortcut

_count_writes = _private.increment_version


class Repeat:
    @staticmethod
    def serves(call: Invocation, shortcut: Shortcut) -> bool:
        """The arguments must be tensors with no history, and values that are not looked into."""
        values, kept = [*call.args, *call.kwargs.values()], set(map(id, call.flat.kept))
        simple = Tensor, bool, int, float, str
        is_flat = all(x is None or type(x) in simple or id(x) in kept for x in values)
        return (
            is_flat
            and shortcut.is_plain
            and all(x.is_contiguous() and not x.requires_grad for x in call.tensors)
        )

    def __init__(self, call: Invocation, shortcut: Shortcut, bindings: Bindings, cache: Cache) -> None:
        self._shortcut, self._bindings, self._cache, self.uses = shortcut, bindings, cache, 0
        values = *call.args, *call.kwargs.values()
        self._form = len(call.args), function_modes(), *call.kwargs
        self._others = [(at, x) for at, x in enumerate(values) if type(x) is not Tensor]
        self._positions = [at for at, x in enumerate(values) if type(x) is Tensor]
        self._check_tensors = guards_on([*call.tensors, *shortcut.kept]).check
        segment = shortcut.plan.segments[0]
        # Places among the arguments, the tensors that last, and then the program's outputs.
        first_output = len(call.tensors) + len(shortcut.kept)
        places = shortcut.places | {slot: at for at, slot in enumerate(segment.outputs, first_output)}
        self._operands, self._written = (
            [places[x] for x in slots] for slots in (segment.slots, segment.counted)
        )
        self._results = [places[at] if is_slot else at for is_slot, at in shortcut.results]
        self._program, self._taken = segment.programs[0], segment.taken
        self._spans = segment.overlaps.spans(
            [[*call.tensors, *shortcut.kept][at] for at in self._operands], bindings
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result, or `MISSED` with nothing done."""
        if (len(args), function_modes(), *kwargs) != self._form:
            return MISSED
        shortcut, values = self._shortcut, (*args, *kwargs.values()) if kwargs else args
        for at, value in self._others:
            if values[at] is not value:
                return MISSED
        arguments = list(map(values.__getitem__, self._positions))
        tensors = arguments + shortcut.kept
        if not (self._check_tensors(*tensors) and shortcut.guards.hold() and shortcut.state.check()):
            return MISSED
        addresses, numbers = (
            list(map(address_of, map(tensors.__getitem__, self._operands))),
            shortcut.numbers.copy(),
        )
        are_new = len(set(map(id, arguments)) - shortcut.lasting_ids) == len(arguments)
        if not are_new or self._spans.conflict(addresses) is not None or any(map(vars, arguments)):
            return MISSED
        for update, positions in shortcut.steps:
            if not update.holds():
                return MISSED
            update.put_numbers(numbers, positions)
        for keys in shortcut.random:
            for position, key in zip(keys, draw_keys(len(keys), self._cache), strict=True):
                numbers[position] = key
        for at in shortcut.cleared:
            tensors[at].grad = None
        self._cache.begin_call()
        tensors += self._program.run(list(map(numbers.__getitem__, self._taken)), self._bindings, addresses)
        for update, _ in shortcut.steps:
            update.advance()
        _count_writes(list(map(tensors.__getitem__, self._written)))
        self.uses += 1
        return unflatten(shortcut.outline, map(tensors.__getitem__, self._results))
