"""Gives Python the value of a tensor, with no flush where it can be worked out on the side."""

import contextlib
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.actions import Expectation
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.runner import Runner
from anfora.torch._tape.call import Kind
from anfora.torch._tape.operators import Intrinsic
from anfora.torch._tape.rules import Made
from anfora.torch._tape.tape import Tape

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

# PyTorch works out a value that takes no more calls than this, on tensors that are no larger.
_MAX_CALLS, _MAX_ELEMENTS = 64, 1 << 20
# It fails the run unless the tensor has the number's value. Any value meets NaN.
_EXPECT = Intrinsic("anfora.expect", lambda *_: None, eager=lambda *_: None)


class Peek(NamedTuple):
    """The part of a tape that one tensor comes from."""

    runner: Runner
    is_cheap: bool
    # Whether no float is rounded in it, so that a program must come to the same.
    is_exact: bool
    # Whether a flush would part the tape's forward pass from a backward pass that is still to come.
    precedes_backward: bool
    reads_state: bool


def peek_at(recorder: "Recorder", tensor: Tensor) -> Peek:
    slot = recorder.slot(tensor)

    def answer(tape: Tape) -> Peek:
        part = Tape(tape.needed_for([slot]))
        rules = [call.rule for call in part.calls if call.kind is Kind.OPERATOR]
        is_small = len(rules) <= _MAX_CALLS and max(x.count for x in part.metas.values()) <= _MAX_ELEMENTS
        is_plain = not part.named and all(rule.operator.overload and not rule.is_keyed for rule in rules)
        computed = [y for rule in rules if rule.operator.base_name != "clone" for y in rule.outputs]
        return Peek(
            Runner(part, [slot], is_pure=True),
            is_cheap=is_small and is_plain,
            is_exact=not any(y.made is not Made.VIEW and y.meta.is_differentiable for y in computed),
            precedes_backward=bool(part.named) and not tape.covered,
            reads_state=not part.writes.keys().isdisjoint(part.borrowed),
        )

    return recorder.pending.ask(("peek", slot), answer)


def read(recorder: "Recorder", tensor: Tensor, is_count: bool = False) -> Any:
    own = [] if is_count else recorder.readings.values[origin := recorder.origin()]
    known = recorder.earlier.values[origin] if recorder.earlier and not is_count else None
    if known is not None and len(known) <= len(own):
        raise Unrecordable(origin, "Python reads a value here that it did not read before")
    own.append(_read(recorder, tensor, None if known is None else known[len(own)]))
    return own[-1]


def _read(recorder: "Recorder", tensor: Tensor, known: Any) -> Any:
    pending, is_integer = recorder.pending, not (tensor.is_floating_point() or tensor.is_complex())
    is_own = isinstance(tensor, StandIn) and tensor._owner is recorder
    if is_own and recorder.slot(tensor) in pending.truths:
        return True
    if recorder.is_export:
        return recorder.assume(tensor)
    try:
        if tensor.numel() != 1:
            raise Foreign
        if known is not None:
            value = known
        elif is_own or pending.writers_of(tensor):
            value = _work_out(recorder, tensor)
        else:
            with _private.DisableTorchDispatch():
                value = real(tensor).item()
    except Foreign:
        return recorder.with_values(lambda: real(tensor).item())
    if is_integer and not recorder.has_flushed and not recorder.is_eager and abs(value) < 2**53:
        with contextlib.suppress(Foreign):
            peek = peek_at(recorder, tensor)
            recorder.operate(_EXPECT, [[tensor, math.nan]], {})
            recorder.actions.append(Expectation(pending.at, value, peek))
            return value
    recorder.is_whole = False
    return value


def _work_out(recorder: "Recorder", tensor: Tensor) -> Any:
    pending, peek = recorder.pending, peek_at(recorder, tensor)
    # A guard against NaN costs one more forward pass here, and nothing once Python is skipped.
    is_guard = tensor.dtype is torch.bool and peek.precedes_backward and not recorder.has_peeked
    is_aliased = any(
        pending.writers_of(pending.borrowed[slot]) - {slot} for slot in peek.runner.tape.borrowed
    )
    if is_aliased or not (peek.is_cheap or (is_guard and not recorder.has_flushed)):
        raise Foreign
    recorder.has_peeked |= not peek.is_cheap
    recorder.expects_change |= peek.reads_state
    return evaluate(recorder, peek)


def evaluate(recorder: "Recorder", peek: Peek) -> Any:
    runner, run = peek.runner, recorder.pending.run
    with recorder.outside():
        values = recorder.pending.values({})
        if peek.is_cheap and all(meta.is_static for meta in runner.tape.metas.values()):
            Interpreter(recorder.cache, runner.tape, run, is_pure=True).run(values, runner.live)
        else:
            runner.run(recorder.cache, values, run)
        return values[runner.live[0]].item()
