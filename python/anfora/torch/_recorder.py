"""Runs PyTorch code on fake tensors, below autograd, and writes each ATen call on a tape.

Below autograd, operators such as `linear` and `lstm` arrive whole. Real tensors, which are the
model's parameters and whatever else the code has at hand, are replaced by stand-ins as they are met.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from anfora._native import Error, supports_aten
from anfora.torch._tape import Call, Tape

aten = torch.ops.aten
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_READS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
VALUES_ADVICE = "the values of a tensor cannot decide control flow, a size or a Python number"


class Schema:
    """What the recorder needs to know of an operator."""

    def __init__(self, operator: OpOverload) -> None:
        schema, namespace = operator._schema, operator.namespace
        self.name = operator.__name__ if namespace == "aten" else f"{namespace}.{operator.__name__}"
        self.is_supported = supports_aten(self.name)
        self.defaults = [(argument.name, argument.default_value) for argument in schema.arguments]
        self.writes = schema.is_mutable
        self.changes_view = torch.Tag.inplace_view in operator.tags
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        base = operator.overloadpacket.__name__
        self.detaches = base in ("detach", "detach_") or base.startswith("new_") or base.endswith("_like")
        # Of the other arguments, these read only the type.
        self.reads_first_only = base == "to" or base.endswith("_as")


schema_of = functools.cache(Schema)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Recorder(TorchDispatchMode):
    def __init__(self, module_names: dict[int, str]) -> None:
        super().__init__()
        self.tape = Tape()
        # Each real tensor that was used, with its stand-in, by `id`.
        self.borrowed: dict[int, tuple[Tensor, Tensor]] = {}
        # Stand-ins that `tensor.data = ...` has put in the place of those.
        self.replaced: dict[int, Tensor] = {}
        # What was refused. The user's code may have caught the exception.
        self.refusals: list[str] = []
        # The tensors that depend on the batch, on a trained weight or on chance.
        self.varying: set[int] = set()
        # For each batch norm that averages over all batches, by the `id` of its mean, their count.
        self.batch_counts: dict[int, Tensor] = {}
        self._module_names = module_names
        self._decomposing: list[OpOverload] = []
        self._uniform: set[int] = set()
        self._never_true: set[int] = set()

    def origin(self) -> str:
        """The line of the user's code that is running, and its module."""
        place = module = ""
        frame: FrameType | None = sys._getframe(1)
        while frame and not (place and module) and frame.f_code.co_name != "run_recorded":
            code = frame.f_code
            if not place and not code.co_filename.startswith(_LIBRARIES):
                place = f"{code.co_filename}:{frame.f_lineno}"
            if not module and code.co_name == "forward":
                module = self._module_names.get(id(frame.f_locals.get("self")), "")
            frame = frame.f_back
        operator = str(self._decomposing[0]) if self._decomposing else ""
        return ", in ".join(part for part in (place, module, operator) if part) or "the model"

    def refuse(self, why: str) -> NoReturn:
        self.refusals.append(f"{self.origin()}: {why}")
        raise Error(self.refusals[-1])

    def blank(self, shape: Sequence[Any], like: Tensor, strides: Sequence[int] | None = None) -> Tensor:
        """A fake tensor that no call has made, with the type and device of `like`."""
        with torch._C.DisableTorchFunction(), _unrecorded(self):
            if strides is None:
                blank = torch.empty(shape, dtype=like.dtype, device=like.device)
            else:
                blank = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        self.define(blank)
        return blank

    def define(self, tensor: Tensor, view_of: int | None = None) -> int:
        try:
            return self.tape.define(tensor, view_of)
        except Error as error:
            self.refuse(str(error))

    def fake(self, tensor: Tensor) -> Tensor:
        """The stand-in of a real tensor, or a fake one itself."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.borrowed:
            with torch._C.DisableTorchFunction():
                self._borrow(tensor)
        return self.replaced.get(id(tensor), self.borrowed[id(tensor)][1])

    def _borrow(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.refuse(f"a {type(tensor).__name__} of layout {tensor.layout} is not supported")
        if tensor.grad_fn is not None:
            self.refuse("a tensor that was computed outside the step needs a gradient: detach it")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            self.refuse("backward hooks on parameters are not supported")
        stand_in = self.blank(tensor.shape, tensor, tensor.stride())
        self.borrowed[id(tensor)] = tensor, stand_in
        if tensor.requires_grad:
            self.tape.track(self.number(stand_in))
            self.varying.add(self.number(stand_in))

    def number(self, tensor: Tensor) -> int:
        number = self.tape.number(self.fake(tensor))
        if number is None:
            self.refuse(
                "this tensor was kept from an earlier call: state that lasts from step to step must be "
                "a buffer, or an attribute that already holds a tensor of its shape"
            )
        return number

    def record(
        self, operator: str, arguments: list[tuple[str, Any]], results: list[int], **more: Any
    ) -> Call:
        call = {"operator": operator, "arguments": [(name, self._encode(x)) for name, x in arguments]}
        call |= {"results": results, "kind": "fresh", "grad": True, "origin": self.origin(), **more}  # type: ignore[dict-item]
        self.tape.calls.append(call)
        return call

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": self.number(value)}
        if isinstance(value, tuple | list):
            return [self._encode(item) for item in value]
        if isinstance(value, float | torch.SymFloat):
            return {"real": repr(float(value))}
        if isinstance(value, torch.SymBool):
            return bool(value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return {"real": repr(float(value))}
        return value if value is None or isinstance(value, int | torch.SymInt) else str(value)

    def _with_stand_ins(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._with_stand_ins(item) for item in value]
        return self.fake(value) if isinstance(value, Tensor) else value

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        with torch._C.DisableTorchFunction():
            try:
                return self._dispatch(func, args, kwargs or {})
            except _READS_VALUES as error:
                self.refuse(f"{error.func} is not supported: {VALUES_ADVICE}")

    def _dispatch(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(func)
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and type(args[0]) is Tensor:
            constant = func(*args)
            self.tape.constants.append((self.define(constant), args[0]))
            return constant
        if schema.changes_view and not isinstance(args[0], FakeTensor):
            self.refuse(f"{func} is not supported on a parameter or buffer")
        if func is aten.is_nonzero.default and self.number(args[0]) in self._never_true:
            return False
        if func is aten.batch_norm.default and id(args[3]) in self.batch_counts:
            with self:
                args = [*args[:6], self.batch_counts[id(args[3])].double().reciprocal(), *args[7:]]
        args, kwargs = self._with_stand_ins(args), {k: self._with_stand_ins(v) for k, v in kwargs.items()}
        if not schema.is_supported and (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        arguments = [
            (name, args[at] if at < len(args) else kwargs.get(name, default))
            for at, (name, default) in enumerate(schema.defaults)
        ]
        operands = [tensor for _, value in arguments for tensor in tensors_in(value)]
        numbers = [self._operand(tensor) for tensor in operands]
        result = _shortcuts.get(func, func)(*args, **kwargs)
        outputs = tensors_in(result)
        if not outputs and not schema.writes and result is not None:
            return result
        if not schema.writes and not schema.detaches and operands and result is operands[0]:
            return result
        call = self.record(schema.name, arguments, [], grad=torch.is_grad_enabled())
        self._note_results(
            schema, call, operands, numbers[:1] if schema.reads_first_only else numbers, outputs
        )
        self._note_layer_drop(func, args, call["results"])
        return result

    def _operand(self, tensor: Tensor) -> int:
        number = self.number(tensor)
        # `Variable(x, requires_grad=True)` sets the flag without a call that any mode sees.
        if tensor.requires_grad and tensor.is_leaf and not self.tape.requires_grad(number):
            self.watch(tensor)
        return self.number(tensor)

    def watch(self, tensor: Tensor) -> None:
        """Makes a leaf require a gradient."""
        if self.tape.root(self.number(tensor)) != self.number(tensor):
            call = self.record("detach.default", [("self", tensor)], [], kind="view")
            call["results"].append(self.define(self.fake(tensor)))
        self.record("autograd.watch", [("self", tensor)], [])
        self.tape.track(self.number(tensor))

    def _note_results(
        self, schema: Schema, call: Call, operands: list[Tensor], numbers: list[int], outputs: list[Tensor]
    ) -> None:
        tape = self.tape
        tracks = call["grad"] and not schema.detaches
        varies = schema.is_random or not self.varying.isdisjoint(numbers)
        for output in outputs:
            number = tape.number(output)
            if (
                number is not None
                and schema.writes
                and not schema.changes_view
                and _fits(tape, number, output)
            ):
                call["kind"] = "write"
                if tracks and any(r.requires_grad and s is output for r, s in self.borrowed.values()):
                    self.refuse("a parameter that requires a gradient is changed in place outside `no_grad`")
                self._uniform.clear()
                self._never_true.clear()
            elif operands and (schema.changes_view or not schema.writes) and _share(output, operands[0]):
                call["kind"] = "view"
                number = self.define(output, numbers[0] if tracks else None)
            else:
                number = self.define(output)
            if tracks and call["kind"] != "view" and any(map(tape.requires_grad, numbers)):
                tape.track(number, numbers)
            if varies:
                self.varying.add(number)
            call["results"].append(number)

    def _note_layer_drop(self, func: OpOverload, args: Sequence[Any], results: list[int]) -> None:
        """Many models ask `if torch.rand([]) < self.layerdrop`, with a rate of zero."""
        if func is aten.rand.default:
            self._uniform.update(results)
        elif func is aten.lt.Scalar and self.number(args[0]) in self._uniform and args[1] <= 0:
            self._never_true.update(results)

    def _decompose(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records an operator as the simpler ones in which PyTorch has written it."""
        if func in self._decomposing:
            return NotImplemented
        self._decomposing.append(func)
        try:
            with self:
                result = func.decompose(*args, **kwargs)
                if result is NotImplemented and func in decomposition_table:
                    result = decomposition_table[func](*args, **kwargs)
            return result
        finally:
            self._decomposing.pop()


class _unrecorded:
    """Takes the recorder off the stack of modes for a while, if it is on it."""

    def __init__(self, recorder: Recorder) -> None:
        self._is_active = torch.utils._python_dispatch._get_current_dispatch_mode() is recorder

    def __enter__(self) -> None:
        if self._is_active:
            self._mode = torch.utils._python_dispatch._pop_mode()

    def __exit__(self, *_: object) -> None:
        if self._is_active:
            torch.utils._python_dispatch._push_mode(self._mode)


def _share(a: Tensor, b: Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def _fits(tape: Tape, number: int, tensor: Tensor) -> bool:
    """False for an `out=` tensor that has been resized."""
    return bool(tape.shape(number) == tensor.shape)


def _recurrent_results(x: Tensor, first: Any, *settings: Any) -> tuple[Tensor, ...]:
    """PyTorch would unroll the layers to find these shapes, which is slow and pins the length."""
    *_, bidirectional, batch_first = settings
    states = tensors_in(first)
    outer = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    outputs = x.new_empty((*outer, states[0].shape[-1] * (2 if bidirectional else 1)))
    return outputs.transpose(0, 1) if batch_first else outputs, *(x.new_empty(s.shape) for s in states)


def _batch_norm_result(*args: Any) -> Any:
    """The momentum may be a tensor here."""
    return aten.batch_norm.default(*args[:6], 0.0, *args[7:])


_shortcuts: dict[OpOverload, Callable[..., Any]] = {
    **dict.fromkeys(_RECURRENT, _recurrent_results),
    aten.batch_norm.default: _batch_norm_result,
}
