"""Records `torch.cond` and `while_loop`.

Each of their functions is recorded on a side branch of the tree of calls. The tape goes on from the fork.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.call import Call, Kind
from anfora.torch._tape.control import Body, BodyCall, Control
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.operators import LENGTH
from anfora.torch._tape.rules import Refusal


class _Trace(NamedTuple):
    parameters: list[int]
    # The tensors that it uses from outside, by their slots.
    outer: dict[int, Tensor]
    calls: list[Call]
    numbers: list[Any]
    results: list[int]
    metas: dict[int, Meta]
    outline: Any

    def types(self) -> list[Any]:
        return [(meta.shape, meta.dtype, meta.device) for meta in map(self.metas.get, self.results) if meta]

    def body(self, shared: list[Tensor]) -> Body:
        places = {id(x): at for at, x in enumerate(shared, len(self.parameters))}
        numbers = {slot: at for at, slot in enumerate(self.parameters)}
        numbers |= {slot: places[id(x)] for slot, x in self.outer.items()}
        metas, calls = [*map(self.metas.__getitem__, self.parameters), *map(Meta.of, shared)], []
        for call in self.calls:
            for slot in (slot for slot in call.results if slot not in numbers):
                numbers[slot] = len(metas)
                metas.append(self.metas[slot])
            operands, results = (tuple(map(numbers.__getitem__, it)) for it in (call.operands, call.results))
            own = tuple(self.numbers[call.first_number :][: len(call.numbers)])
            calls.append(BodyCall(call.rule, operands, results, own, repr(own), call.origin))
        results = tuple(map(numbers.__getitem__, self.results))
        return Body(len(self.parameters) + len(shared), tuple(calls), results, metas)


def _trace(recorder: Recorder, function: Callable[..., Any], given: Sequence[Any], carries: bool) -> _Trace:
    pending, actions = recorder.pending, len(recorder.actions)
    was_dry, recorder.is_dry = recorder.is_dry, True
    try:
        with pending.side_branch():
            arguments = [x.clone() for x in given] if carries else given
            fork = pending.at
            outputs, outline = _private.tree_flatten(recorder.relay(function, *arguments))
            if not all(isinstance(y, Tensor) for y in outputs):
                raise Unrecordable
            with _private.DisableTorchFunction():
                parameters = list(map(recorder.slot, arguments if carries else ()))
                results = list(map(recorder.slot, outputs))
            calls = [call for call in pending.at.back_to(fork.depth) if call.kind is not Kind.BORROW][::-1]
            is_plain = all(call.kind is Kind.OPERATOR and call.rule.operator is not LENGTH for call in calls)
            # An action is a draw or a read, which would not be repeated with the body.
            if not is_plain or len(recorder.actions) > actions:
                raise Unrecordable
            used = [slot for call in calls for slot in call.operands] + results
            outer = {
                slot: x
                for slot in used
                if (slot < fork.slots or slot in pending.borrowed)
                and slot not in parameters
                and (x := pending.tensor_in(slot)) is not None
            }
            return _Trace(
                parameters, outer, calls, [*pending.run.numbers], results, pending.tape.metas, outline
            )
    finally:
        recorder.is_dry = was_dry
        del recorder.actions[actions:]


def _record(recorder: Recorder, name: str, given: Sequence[Any], traces: Sequence[_Trace]) -> Any:
    shared = list({id(x): x for trace in traces for x in trace.outer.values()}.values())
    with _private.DisableTorchFunction():
        operator = Control(name, (traces[0].body(shared), traces[1].body(shared)))
        results = recorder.operate(operator, [list(given), shared], {})
    return NotImplemented if type(results) is Refusal else results


def _cond(recorder: Recorder, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(condition, Tensor):
        return recorder.relay(then if condition else otherwise, *operands)
    first, second = traces = [
        _trace(recorder, branch, operands, carries=False) for branch in (then, otherwise)
    ]
    if first.outline != second.outline or first.types() != second.types():
        return NotImplemented
    results = _record(recorder, "cond", [condition], traces)
    return results if results is NotImplemented else _private.tree_unflatten(results, first.outline)


def _while_loop(
    recorder: Recorder, test: Any, body: Any, values: Sequence[Any], others: Sequence[Any]
) -> Any:
    if others or not all(isinstance(x, Tensor) for x in values):
        return NotImplemented
    traces = [_trace(recorder, function, values, carries=True) for function in (test, body)]
    is_test = [(shape, dtype) for shape, dtype, _ in traces[0].types()] == [((), torch.bool)]
    if not is_test or traces[1].types() != [(tuple(x.shape), x.dtype, x.device) for x in values]:
        return NotImplemented
    results = _record(recorder, "while_loop", values, traces)
    return results if results is NotImplemented else _private.tree_unflatten(results, traces[1].outline)


_BY_WRAPPER: dict[str, Callable[..., Any]] = {
    "_cond_op_wrapper": _cond,
    "_while_loop_op_wrapper": _while_loop,
}


def higher_order(recorder: Recorder, original: Any, wrapper: Any, args: Any, kwargs: Any = None) -> Any:
    """Stands for the function through which PyTorch hands these operators to Dynamo."""
    if (handler := _BY_WRAPPER.get(getattr(wrapper, "__name__", ""))) and not (kwargs or recorder.is_eager):
        try:
            with recorder.lock:
                if (result := handler(recorder, *args)) is not NotImplemented:
                    return result
        except Unrecordable:
            pass
    return original(wrapper, args, kwargs)
