"""Lets Python code read values that follow from the batch's ids, labels and masks.

A small program works out each such value. The capture holds only for the batches on which that program
gives the same value again, and the step checks it too.

A test of floats for NaN or infinity is taken to find none, and the step fails if it does find one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from anfora._native import TorchModel
from anfora.torch._decompositions import nonzero_static
from anfora.torch._operators import aten
from anfora.torch._program import Program, native_device, setting_for
from anfora.torch._tape import Call

if TYPE_CHECKING:
    from anfora.torch._recorder import Recorder

# What each test gives for finite numbers, and the operators that combine tests which agree.
_TESTS = {"isfinite": True, "isnan": False, "isinf": False}
_OF_CONDITIONS = {
    "all", "any", "logical_not", "bitwise_not", "logical_and", "logical_or", "bitwise_and", "bitwise_or",
    "__and__", "__or__",
}  # fmt: skip


@dataclass(frozen=True)
class Assumption:
    origin: str
    # Takes the batch, and gives the value.
    probe: Program
    value: Any

    def holds(self, batch: Sequence[Tensor]) -> bool:
        return bool(_run(self.probe, batch) == self.value)


def _run(probe: Program, batch: Sequence[Tensor]) -> Any:
    return probe.run(batch, tuple(x.shape for x in batch), None)[0].item()


class _Unknowable(Exception):
    """The value depends on floats of the batch, on a tensor of the module, or on chance."""


class Assumptions:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.made: list[Assumption] = []
        # The call's tensors, the numbers of their stand-ins, and the values of the symbols in their shapes.
        self.batch: Sequence[Tensor] = ()
        self.numbers: list[int] = []
        self.symbols: dict[str, int] = {}
        # Inside a function that branches on a tensor only to raise an error, what it then demands.
        self.demand = ""
        # The places of the guards that only the step itself checks.
        self.guards: list[str] = []

    def answer(self, func: OpOverload, args: Sequence[Any]) -> Any:
        """The result of an operator that needs its operands' values, or else `NotImplemented`."""
        try:
            if func is aten._local_scalar_dense.default:
                return self._assume(args[0])
            if func is aten.equal.default:
                return args[0].shape == args[1].shape and self._assume((args[0] == args[1]).all())
            if func is aten.nonzero.default:
                return self._nonzero(args[0] != 0)
            if func is aten.masked_select.default:
                x, mask = torch.broadcast_tensors(*args)
                return x.flatten()[self._nonzero(mask.flatten())[:, 0]]
            if func is aten.index.Tensor and any(map(_is_mask, args[1])):
                lists = [
                    self._nonzero(index != 0).unbind(1) if _is_mask(index) else [index] for index in args[1]
                ]
                _check_masks(args[0], args[1])
                return func(args[0], [index for indices in lists for index in indices])
        except _Unknowable:
            if func is aten._local_scalar_dense.default:
                return self._expect(args[0])
        return NotImplemented

    def _expect(self, condition: Tensor) -> Any:
        """The value of a condition that only guards against bad numbers."""
        value = False if self.demand else self._when_finite(self._recorder.number(condition))
        if value is None or condition.dtype != torch.bool:
            return NotImplemented
        message = self.demand or "what Python code tests for NaN or infinity is finite"
        torch._assert_async(condition == value, message)
        self.guards.append(self._recorder.origin())
        return value

    def _when_finite(self, number: int) -> bool | None:
        call = next((c for c in reversed(self._recorder.tape.calls) if number in c["results"]), None)
        name = call["operator"].split(".")[0] if call else ""
        if call is None or name not in _OF_CONDITIONS:
            return _TESTS.get(name)
        values = {self._when_finite(operand) for operand in _numbers_in(call["arguments"])}
        value = values.pop() if len(values) == 1 else None
        return None if value is None else value != name.endswith("_not")

    def _nonzero(self, mask: Tensor) -> Tensor:
        total = mask.sum()
        # A count that is one of the mask's sizes may well follow that size from batch to batch.
        sizes = [size for size in (*mask.shape[:1], mask.numel()) if self._probe(total == size).value]
        count = sizes[0] if sizes and self._assume(total == sizes[0]) else self._assume(total)
        return nonzero_static(mask, size=count)

    def _assume(self, tensor: Tensor) -> Any:
        assumption = self._probe(tensor)
        if assumption.value != assumption.value:
            raise _Unknowable
        self.made.append(assumption)
        message = f"a value that Python code has read is {assumption.value}"
        arguments = [("self", tensor == assumption.value), ("assert_msg", message)]
        self._recorder.record("_assert_async.msg", arguments, [])
        return assumption.value

    def _probe(self, tensor: Tensor) -> Assumption:
        recorder, tape = self._recorder, self._recorder.tape
        number, device = recorder.number(tensor), tensor.device
        inputs = [(f"input{at}", number) for at, number in enumerate(self.numbers)]
        fields = {"symbols": self.symbols, "inputs": inputs, "weights": [], "results": [number]}
        text = tape.to_json(calls=self._sources(number), **fields)
        with _disable_current_modes():
            model = TorchModel(text, tape.constant_bytes())
            if model.takes_key:
                raise _Unknowable
            native = model.evaluation(native_device(device, setting_for(device)))
            probe = Program(native, device, [(tensor.dtype, device)])
            return Assumption(recorder.origin(), probe, _run(probe, self.batch))

    def _sources(self, number: int) -> list[Call]:
        """The calls that a tensor's value comes from. Going by memory takes in the writes to its views."""
        recorder, tape = self._recorder, self._recorder.tape

        def memory(numbers: list[int]) -> set[int]:
            return {recorder.memory_key(tape.tensor(number)) for number in numbers}

        needed, calls = memory([number]), list[Call]()
        made = memory([number for number, _ in tape.constants])
        for call in reversed(tape.calls):
            operands, results = memory(_numbers_in(call["arguments"])), memory(call["results"])
            # Batch norm writes its statistics, which are not among its results.
            if not needed.isdisjoint(results | operands if "batch_norm" in call["operator"] else results):
                calls.insert(0, call)
                needed |= operands
                made |= results - operands
        whole = [at for at, x in zip(self.numbers, self.batch, strict=True) if not x.is_floating_point()]
        if not needed <= made | memory(whole):
            raise _Unknowable
        return calls


def _numbers_in(value: Any) -> list[int]:
    if isinstance(value, tuple | list):
        return [number for item in value for number in _numbers_in(item)]
    return [value["tensor"]] if isinstance(value, dict) and "tensor" in value else []


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _check_masks(x: Tensor, indices: Sequence[Any]) -> None:
    axis = 0
    for index in indices:
        if _is_mask(index) and index.shape != x.shape[axis : axis + index.ndim]:
            raise IndexError(f"a mask of shape {index.shape} does not fit axis {axis} of the shape {x.shape}")
        axis += index.ndim if _is_mask(index) else 1
