"""Records a forward pass as a graph that needs neither Python nor PyTorch, or says why there is none."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record import values
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._run.cache import Cache
from anfora.torch._run.program import crosses_as_it_is
from anfora.torch._run.segment import device_of
from anfora.torch._skip.invocation import Invocation, record_call
from anfora.torch._skip.nested import Flattened
from anfora.torch._state import purity
from anfora.torch._state.copies import Change
from anfora.torch._state.observer import Observer
from anfora.torch._tape.call import Kind
from anfora.torch._tape.encoding import Encoder
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.operators import aten, operator_of
from anfora.torch._tape.readings import Readings
from anfora.torch._tape.sizes import Sizes
from anfora.torch._tape.tape import Tape

# For each input, whether each of its axes takes any size.
Axes = list[list[bool]]

# What each test gives for finite numbers, and the operators that combine tests which agree.
_TESTS = {"isfinite": True, "isnan": False, "isinf": False}
_OF_CONDITIONS = {
    "all", "any", "logical_not", "bitwise_not", "logical_and", "logical_or", "bitwise_and", "bitwise_or",
    "__and__", "__or__",
}  # fmt: skip


class Refused(Error):
    """The step cannot be exported, whichever of its sizes are fixed."""

    def __init__(self, place: str, what: str) -> None:
        super().__init__(f"{place}: the step cannot be exported, as {what}")


class _Traced(StandIn):
    """Libraries take it for a fake tensor, and so leave out their looks at its values."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _private.FakeTensor  # type: ignore[no-any-return]

    fake_mode = None


class _Recorder(Recorder):
    stand_in, is_export = _Traced, True

    def assume(self, tensor: Tensor) -> Any:
        slot, peek = self.slot(tensor), values.peek_at(self, tensor)
        part, tape = peek.runner.tape, self.pending.tape
        is_constant = all(id(self.pending.borrowed[slot]) in self.constants for slot in part.borrowed)
        if is_constant and peek.is_cheap and all(meta.is_static for meta in part.metas.values()):
            return values.evaluate(self, peek)
        if _is_never_dropped(tape, slot, self.pending.run.numbers):
            return False
        is_variance = _is_called_by(torch.nn.functional.gaussian_nll_loss)
        value = False if is_variance else _when_finite(tape, slot)
        if value is None:
            raise Unrecordable(self.origin(), "Python needs a tensor's values")
        message = "no variance is negative" if is_variance else "what Python tests for NaN is finite"
        holds = tensor if value else self.operate(operator_of(aten.logical_not.default), [tensor], {})
        self.operate(operator_of(aten._assert_async.msg), [holds, message], {})
        return value


def _is_called_by(function: Any) -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None


def _name_of_maker(tape: Tape, slot: int) -> str:
    call = tape.makers[slot]
    is_as_made = call.kind is Kind.OPERATOR and tape.storages[slot] not in tape.writes
    return call.rule.operator.name.split(".")[0] if is_as_made else ""


def _is_never_dropped(tape: Tape, slot: int, numbers: list[Any]) -> bool:
    """Many models ask `if torch.rand([]) < self.layerdrop`, with a rate of zero."""
    call = tape.makers[slot]
    is_test = _name_of_maker(tape, slot) == "lt" and _name_of_maker(tape, call.operands[0]) == "rand"
    return is_test and bool(call.numbers) and numbers[call.first_number] <= 0


def _when_finite(tape: Tape, slot: int) -> bool | None:
    """The value of a condition that only guards against bad numbers."""
    if (name := _name_of_maker(tape, slot)) not in _OF_CONDITIONS:
        return _TESTS.get(name)
    found = {_when_finite(tape, operand) for operand in tape.makers[slot].operands}
    value = found.pop() if len(found) == 1 and tape.metas[slot].dtype is torch.bool else None
    return None if value is None else value != name.endswith("_not")


class Capture:
    """The model takes the call's tensors, then `copied`, then a random key if it needs one."""

    def __init__(
        self, function: Callable[..., Any], cache: Cache, call: Invocation, axes: Axes | None
    ) -> None:
        has_lengths = cache.counted.latest is not None
        fixed = [[False] * x.ndim for x in call.tensors]
        self.sizes = Sizes(axes or fixed) if axes or has_lengths else None
        own = Cache(cache.module, strict=False)
        own.counted = cache.counted
        recorder = _Recorder(own, is_dry=True, sizes=self.sizes)

        def doubt(value: Any) -> None:
            if purity.is_changing(value):
                raise Unrecordable(
                    recorder.origin(), "Python draws random numbers, reads a clock or advances an iterator"
                )

        recorder.observer = observer = Observer(doubt)
        with torch.random.fork_rng(devices=[]), Sizes.for_any_size(has_lengths):
            try:
                self._capture(recorder, function, call.with_stand_ins(recorder), cache)
            except Unrecordable as why:
                # Symbolic sizes may be the cause, so the export tries again with fewer.
                raise (Error(": ".join(why.args)) if axes else Refused(*why.args)) from None
            finally:
                observer.take_back()
                recorder.abandon()

    def _capture(
        self, recorder: _Recorder, function: Callable[..., Any], call: Invocation, cache: Cache
    ) -> None:
        pending, observer = recorder.pending, recorder.observer
        inputs = [recorder.slot(x) for x in call.tensors]
        results = [
            recorder.slot(y)
            for y in Flattened(record_call(recorder, function, call.args, call.kwargs)).tensors
        ]
        carried = self._record_assignments(recorder)
        tape = Tape(pending.tape.calls)
        changes, recorder.readings = observer.changes, Readings()
        if self.sizes:
            self.sizes.repeat_lengths()
        # A second call shows which of the changes that the first has made go on, and which of them count.
        record_call(recorder, function, call.args, call.kwargs)
        _check_counts_nothing(changes, observer)
        _check_same_again(tape, pending.tape, carried | set(inputs))
        for varied in (each for each in tape.calls if each.site in cache.changed_sites):
            raise Refused(varied.origin, "a Python number here has changed from call to call")

        device = device_of(tape)
        borrowed = {slot: pending.borrowed[slot] for slot in tape.borrowed if slot not in inputs}
        names = {slot: f"input{slot}" for slot in inputs}
        names |= {slot: tape.makers[slot].origin or f"tensor{slot}" for slot in borrowed}
        for slot, tensor in borrowed.items():
            if tensor.is_complex():
                raise Error(
                    f"`{names[slot]}` is complex, and cannot be exported: make it with `view_as_complex`"
                )
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks or not tensor.is_leaf:
                raise Error(f"`{names[slot]}` has hooks or a history in PyTorch, and cannot be exported")
        if tape.fault:
            raise Refused(tape.fault[0], f"{tape.fault[1]} runs in PyTorch")
        weights = [slot for slot in borrowed if crosses_as_it_is(tape.metas[slot], device)]
        copied = [slot for slot in borrowed if slot not in weights]
        self.weights = [(names[slot], borrowed[slot]) for slot in weights]
        self.copied = [(names[slot], borrowed[slot]) for slot in copied]
        encoder = Encoder(self.sizes, pending.run.numbers)
        self.model = encoder.model(tape, inputs + copied, weights, results, names, is_contiguous=True)
        sizes = [size for slot in inputs for size in tape.metas[slot].shape]
        dtypes = [tape.metas[slot].dtype for slot in results]
        self.signature = [size if isinstance(size, int) else size.node.expr for size in sizes], dtypes

    @staticmethod
    def _record_assignments(recorder: Recorder) -> set[int]:
        """`self.state = ...` becomes a write to the tensor that was there. Gives the new tensors' slots."""

        def is_state(old: Any, new: Any) -> bool:
            is_read = isinstance(new, Tensor) and id(old) in recorder.pending.slots and not old.requires_grad
            return is_read and Meta.of(new).is_static and (new.shape, new.dtype) == (old.shape, old.dtype)

        pairs = [(old, new) for _, _, old, new in recorder.observer.changes if is_state(old, new)]
        with torch.no_grad():
            copies = [recorder.operate(operator_of(aten.clone.default), [new], {}) for _, new in pairs]
            for (old, _), copy in zip(pairs, copies, strict=True):
                recorder.operate(operator_of(aten.copy_.default), [old, copy], {})
        return {recorder.slot(new) for _, new in pairs}


def _check_counts_nothing(first: list[Change], observer: Observer) -> None:
    before = {(id(change.holder), change.key): change.new for change in first}
    for holder, key, _, new in observer.changes:
        if isinstance(new, int | float) and isinstance(key, str) and before.get((id(holder), key)) != new:
            name = "a variable" if key == "cell_contents" else f"`{key}`"
            raise Refused(observer.places.get(key, "the loss"), f"Python changes {name} at each call")


def _check_same_again(first: Tape, both: Tape, carried: set[int]) -> None:
    """The second call may use a table that the first has made, but nothing from a batch or a weight."""
    kept, second = first.makers.keys() - carried - set(first.borrowed), both.calls[len(first.calls) :]
    for call in second:
        for slot in kept.intersection(call.operands):
            part = Tape(first.needed_for([slot]))
            if part.named or not carried.isdisjoint(part.borrowed) or first.storages[slot] in both.writes:
                raise Refused(call.origin, "it keeps a tensor from call to call, where none was at first")
    seen = {(call.site, repr(call.numbers)) for call in first.calls}
    for call in second:
        if call.kind is Kind.OPERATOR and (call.site, repr(call.numbers)) not in seen:
            raise Refused(call.origin, "Python does something else here at the next call")
