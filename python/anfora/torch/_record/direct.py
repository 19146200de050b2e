"""Follows a function in the tree of calls without the dispatcher, where it has been one operator before."""

from collections.abc import Sequence
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anfora.torch import _private
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._tape.call import Call, Kind
from anfora.torch._tape.rules import Made

_ATOMS = {type(None), bool, int, str, torch.dtype}
# A function from these chooses its operator by its arguments alone. A tensor's method names no module.
_MODULES = ("torch", "torch._C._nn", "torch.nn.functional")
_NATIVE = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
# The functions that have been one operator somewhere.
_simple: set[Any] = set()


class _Known(NamedTuple):
    """What a function has done at one place in the tree."""

    # Its arguments, but for tensors and floats.
    form: list[Any]
    floats: list[float]
    call: Call
    numbers: list[Any]
    # Whether other floats give the same call too, as its numbers.
    passes_floats: bool


def call(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    pending = recorder.pending
    start, count = pending.at, len(pending.run.numbers)
    form, tensors, floats = _split(recorder, args, kwargs) if function in _simple else (None, [], [])
    known: _Known | None = start.memo.get(function)
    if known and known.form == form and (known.passes_floats or known.floats == floats):
        with recorder.lock:
            if _are_operands(recorder, tensors, known.call):
                pending.at = known.call
                pending.run.numbers += floats if known.passes_floats else known.numbers
                ((meta, made, operand),) = known.call.rule.outputs
                return tensors[operand] if made is Made.SAME else recorder.new(known.call.results[0], meta)
    result = function(*args, **kwargs)
    last = pending.at
    if recorder.pending is pending and last is not start and _is_one_operator(start, last):
        if form is None:
            _simple.update([function] if getattr(function, "__module__", "torch") in _MODULES else [])
        elif _is_repeatable(recorder, last, tensors, result):
            new = _Known(form, floats, last, pending.run.numbers[count:], False)
            start.memo[function] = new._replace(passes_floats=_passes_floats(function, known, new))
    return result


def _split(
    recorder: Recorder, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any] | None, list[Tensor], list[float]]:
    """The form is None if some argument needs a closer look."""
    form, tensors, floats = [torch.is_grad_enabled(), torch.get_default_dtype(), *kwargs], [], []
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _ATOMS:
            form += kind, value
        elif kind is Tensor or kind is nn.Parameter or (kind is StandIn and value._owner is recorder):
            form.append(Tensor)
            tensors.append(value)
        elif kind is not float:
            return None, [], []
        elif value:
            form.append(float)
            floats.append(value)
        else:
            # A zero has a sign, and some operators take it only as a constant.
            form.append(repr(value))
    return form, tensors, floats


def _are_operands(recorder: Recorder, tensors: list[Tensor], call: Call) -> bool:
    """Borrows the real ones, as the operator would."""
    try:
        return tuple(map(recorder.slot, tensors)) == call.operands and recorder.pending.at is call.parent
    except Foreign:
        return False


def _is_one_operator(start: Call, last: Call) -> bool:
    return last.kind is Kind.OPERATOR and all(
        call is last or call.kind is Kind.BORROW for call in last.back_to(start.depth)
    )


def _passes_floats(function: Any, earlier: _Known | None, new: _Known) -> bool:
    """Whether C++ has twice handed other floats on to the same call. Python might branch on them."""
    if not (
        earlier and isinstance(function, _NATIVE) and earlier.call is new.call and earlier.form == new.form
    ):
        return False
    is_as_given = all(repr(x.numbers) == repr(x.floats) for x in (earlier, new))
    is_told_apart = len({*earlier.floats, *new.floats}) == 2 * len(new.floats)
    return is_as_given and is_told_apart and not new.call.rule.pins


def _is_repeatable(recorder: Recorder, last: Any, tensors: list[Tensor], result: Any) -> bool:
    rule = last.rule
    if (
        rule.result is not Tensor
        or rule.writes
        or rule.is_keyed
        or rule.operator.detaches
        or rule.operator.is_random
    ):
        return False
    with _private.DisableTorchFunction():
        slots = tuple(map(recorder.slot, [*tensors, result]))
    return slots == (*last.operands, *last.results)
