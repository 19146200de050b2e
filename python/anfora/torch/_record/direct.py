"""Follows a function in the tree of calls without the dispatcher, where it has been one operator before."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._tape.call import Kind
from anfora.torch._tape.rules import Made

_ATOMS = {type(None), bool, int, str, torch.dtype}
# A function from these chooses its operator by its arguments alone. A tensor's method names no module.
_MODULES = ("torch", "torch._C._nn", "torch.nn.functional")
# The functions that have been one operator somewhere.
_simple: set[Any] = set()


def call(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    pending = recorder.pending
    start, numbers = pending.at, len(pending.run.numbers)
    key, tensors = _key(recorder, function, args, kwargs) if function in _simple else (None, [])
    if key and (known := start.memo.get(function)) and known[0] == key:
        with recorder.lock:
            _, pending.at, own = known
            pending.run.numbers += own
            ((meta, made, operand),) = pending.at.rule.outputs
            return tensors[operand] if made is Made.SAME else recorder.new(pending.at.results[0], meta)
    result = function(*args, **kwargs)
    last = recorder.pending.at
    if last.parent is start and last.kind is Kind.OPERATOR and recorder.pending is pending:
        if key is None:
            _simple.update([function] if getattr(function, "__module__", "torch") in _MODULES else [])
        elif _is_repeatable(recorder, last, tensors, result):
            start.memo[function] = key, last, pending.run.numbers[numbers:]
    return result


def _key(
    recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Tensor]]:
    """None unless each tensor has its slot already."""
    key, tensors, slots = (
        [torch.is_grad_enabled(), torch.get_default_dtype(), *kwargs],
        [],
        recorder.pending.slots,
    )
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _ATOMS or kind is float:
            key += kind, repr(value) if kind is float else value
        elif kind is StandIn and value._owner is recorder:
            key += Tensor, value._slot
            tensors.append(value)
        elif id(value) in slots and not recorder.pending.exposed:
            key += Tensor, slots[id(value)]
            tensors.append(value)
        else:
            return None, []
    return key, tensors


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
    with torch._C.DisableTorchFunction():
        slots = tuple(map(recorder.slot, [*tensors, result]))
    return slots == (*last.operands, *last.results)
