"""Runs PyTorch code on fake tensors, below autograd, and writes each ATen call on a tape.

Below autograd, operators such as `linear` and `lstm` arrive whole. Real tensors, which are the
model's parameters and whatever else the code has at hand, are replaced by stand-ins as they are met.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from anfora._native import Error
from anfora.torch._assumptions import Assumptions
from anfora.torch._complex import ComplexNumbers, involves_complex
from anfora.torch._operators import Operator, aten, operator_of, tensors_in
from anfora.torch._strides import absolute_strides, resize
from anfora.torch._tape import Call, Tape, as_real, memory_order

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_READS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
VALUES_ADVICE = "the values of a tensor cannot decide control flow, a size or a Python number"
_EXCEPTION = "unless they follow from the batch's integers and masks alone"
_KEPT = (
    "this tensor was kept from an earlier call: state that lasts from step to step must be "
    "a buffer, or an attribute that already holds a tensor of its shape"
)


class Recorder(TorchDispatchMode):
    def __init__(self, module_names: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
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
        self.inputs: list[int] = []
        self.reads_input_strides = False
        # Memory that may not be written to, by `memory_key`.
        self.read_only: set[int] = set()
        self.complex, self.assumptions = ComplexNumbers(self), Assumptions(self)
        self._module_names = module_names
        self._decomposing: list[OpOverload] = []
        self._unsupported: list[str] = []
        # The first tensor in each piece of memory.
        self._owners: dict[int, Tensor] = {}
        # The tensors that may not be used, each with the reason.
        self._forbidden: dict[int, str] = {}
        self._uniform: set[int] = set()
        # The conditions that Python code may branch on, with their values.
        self._truths: dict[int, bool] = {}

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
        self.refusals.append("\n".join([*dict.fromkeys(self._unsupported), f"{self.origin()}: {why}"]))
        raise Error(self.refusals[-1])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets operators reach the fake tensors without being recorded."""
        is_active = _get_current_dispatch_mode() is self
        with (
            torch._C.DisableTorchFunction(),
            _pop_mode_temporarily() if is_active else contextlib.nullcontext(),
        ):
            yield

    def blank(self, shape: Sequence[Any], like: Tensor, strides: Sequence[int] | None = None) -> Tensor:
        """A fake tensor that no call has made, with the type and device of `like`."""
        with self.paused():
            if strides is None:
                blank = torch.empty(shape, dtype=like.dtype, device=like.device)
            else:
                blank = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        self.define(blank)
        return blank

    def define(self, tensor: Tensor, view_of: int | None = None) -> int:
        try:
            number = self.tape.define(tensor, view_of)
        except Error as error:
            self.refuse(str(error))
        self._owners.setdefault(_storage(tensor), tensor)
        return number

    def memory_key(self, tensor: Tensor) -> int:
        return _storage(self.fake(tensor))

    def owner_of(self, tensor: Tensor) -> Tensor:
        return self._owners[self.memory_key(tensor)]

    def adopt(self, vector: Tensor) -> None:
        """Makes a view of the whole of some memory its owner, since the first one has changed its shape."""
        self._owners[_storage(vector)] = vector

    def memory_of(self, tensor: Tensor) -> Tensor:
        """A vector that is a view of all the memory that `tensor` lies in."""
        owner = self.owner_of(tensor)
        order = memory_order(owner)
        if order is None or self.tape.shape(self.tape.first_number(owner)) != owner.shape:
            self.refuse("this tensor's memory has a layout that is not supported")
        return owner.permute(order).view(-1)

    def fake(self, tensor: Tensor) -> Tensor:
        """The stand-in of a real tensor, or a fake one itself."""
        if tensor.is_complex():
            self.refuse("a complex tensor is not supported here: use `torch.view_as_real`")
        return tensor if isinstance(tensor, FakeTensor) else self.pair_of(tensor)

    def pair_of(self, tensor: Tensor) -> Tensor:
        """The stand-in of a real tensor. That of a complex one has a last axis for the two parts."""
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
        if tensor.is_conj():
            self.refuse("a lazily conjugated tensor is not supported: call `resolve_conj` on it beforehand")
        with _disable_current_modes():
            memory = as_real(tensor)
        stand_in = self.blank(memory.shape, memory, memory.stride())
        self.borrowed[id(tensor)] = tensor, stand_in
        if tensor.requires_grad:
            self.tape.track(self.number(stand_in))
            self.varying.add(self.number(stand_in))

    def number(self, tensor: Tensor) -> int:
        number = self.tape.number(self.fake(tensor))
        if number is None or number in self._forbidden:
            self.refuse(_KEPT if number is None else self._forbidden[number])
        return number

    @contextlib.contextmanager
    def forbidding(self, numbers: set[int]) -> Iterator[None]:
        """Refuses any use of these tensors, and records nothing."""
        calls, forbidden = self.tape.calls, self._forbidden
        self.tape.calls, self._forbidden = list(calls), forbidden | dict.fromkeys(numbers, _KEPT)
        yield
        self.tape.calls, self._forbidden = calls, forbidden

    def retire(self, tensor: Tensor, why: str) -> None:
        """Refuses any later use of the tensors that share this one's memory."""
        sharing = (at for at, other in enumerate(self.tape.tensors()) if _storage(other) == _storage(tensor))
        self._forbidden |= dict.fromkeys(sharing, why)

    def record(
        self, operator: str, arguments: list[tuple[str, Any]], results: list[int], **more: Any
    ) -> Call:
        call: Call = {"operator": operator, "arguments": [(name, self._encode(x)) for name, x in arguments]}
        call |= {"results": results, "kind": "fresh", "grad": True, "origin": self.origin(), **more}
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
                with self:
                    if (result := self.assumptions.answer(func, args)) is not NotImplemented:
                        return result
                self.refuse(f"{error.func} is not supported: {VALUES_ADVICE}, {_EXCEPTION}")
            except fake_tensor.UnsupportedOperatorException as error:
                self.refuse(f"{error.func} is not supported")

    def _dispatch(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if involves_complex(func, args, kwargs):
            return self._on_parts(func, args, kwargs)
        operator = operator_of(func)
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and type(args[0]) is Tensor:
            constant = func(*args)
            self.tape.constants.append((self.define(constant), args[0]))
            return constant
        if func in (aten.resize_.default, aten.resize_as_.default):
            return resize(self, args[0], getattr(args[1], "shape", args[1]), **kwargs)
        if operator.changes_view and not isinstance(args[0], FakeTensor):
            self.refuse(f"{func} is not supported on a parameter or buffer")
        if func is aten.is_nonzero.default and self.number(args[0]) in self._truths:
            return self._truths[self.number(args[0])]
        if func is aten.as_strided.default:
            args, kwargs = absolute_strides(self, *args, **kwargs), {}
        if func is aten.batch_norm.default and id(args[3]) in self.batch_counts:
            with self:
                args = [*args[:6], self.batch_counts[id(args[3])].double().reciprocal(), *args[7:]]
        args, kwargs = self._with_stand_ins(args), {k: self._with_stand_ins(v) for k, v in kwargs.items()}
        if (
            not operator.is_supported
            and (result := self._decompose(func, args, kwargs)) is not NotImplemented
        ):
            return result
        arguments = [
            (name, args[at] if at < len(args) else kwargs.get(name, default))
            for at, (name, default) in enumerate(operator.defaults)
        ]
        operands = [tensor for _, value in arguments for tensor in tensors_in(value)]
        numbers = [self._operand(tensor) for tensor in operands]
        result = operator.fake(*args, **kwargs)
        outputs = tensors_in(result)
        if not outputs and not operator.writes and result is not None:
            return result
        if not operator.writes and not operator.detaches and operands and result is operands[0]:
            return result
        call = self.record(operator.name, arguments, [], grad=torch.is_grad_enabled())
        self._note_results(
            operator, call, operands, numbers[:1] if operator.reads_first_only else numbers, outputs
        )
        self._note_conditions(func, args, outputs)
        if not operator.is_supported:
            self._unsupported.append(f"{call['origin']}: {func} is not supported")
        return result

    def _on_parts(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            result = self.complex.call(func, args, kwargs)
            # Only composites: PyTorch's other decompositions take a complex tensor for a number.
            result = func.decompose(*args, **kwargs) if result is NotImplemented else result
        if result is NotImplemented:
            self.refuse(f"{func} is not supported on complex numbers")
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
        self,
        operator: Operator,
        call: Call,
        operands: list[Tensor],
        numbers: list[int],
        outputs: list[Tensor],
    ) -> None:
        tape = self.tape
        tracks = call["grad"] and not operator.detaches
        varies = operator.is_random or not self.varying.isdisjoint(numbers)
        for output in outputs:
            number = tape.number(output)
            if (
                number is not None
                and operator.writes
                and not operator.changes_view
                and _fits(tape, number, output)
            ):
                call["kind"] = "write"
                if tracks and any(r.requires_grad and s is output for r, s in self.borrowed.values()):
                    self.refuse("a parameter that requires a gradient is changed in place outside `no_grad`")
                if _storage(output) in self.read_only:
                    self.refuse(
                        "a write to a complex tensor, after `view_as_real`, `conj` or a reshape of it, "
                        "is not supported: clone it first"
                    )
                self._uniform.clear()
                self._truths.clear()
            elif (
                operands
                and (operator.changes_view or not operator.writes)
                and _storage(output) == _storage(operands[0])
            ):
                call["kind"] = "view"
                number = self.define(output, numbers[0] if tracks else None)
            else:
                number = self.define(output)
            if tracks and call["kind"] != "view" and any(map(tape.requires_grad, numbers)):
                tape.track(number, numbers)
            if varies:
                self.varying.add(number)
            call["results"].append(number)

    def _note_conditions(self, func: OpOverload, args: Sequence[Any], outputs: list[Tensor]) -> None:
        # Many models ask `if torch.rand([]) < self.layerdrop`, with a rate of zero.
        if func is aten.rand.default:
            self._uniform.add(self.number(outputs[0]))
        elif func is aten.lt.Scalar and self.number(args[0]) in self._uniform and args[1] <= 0:
            self._truths[self.number(outputs[0])] = False
        # `torch.distributions` raises unless this holds. The step checks it when it runs.
        elif func is aten._is_all_true.default:
            self.record(
                "_assert_async.msg", [("self", outputs[0]), ("assert_msg", "the arguments are valid")], []
            )
            self._truths[self.number(outputs[0])] = True

    def _decompose(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records an operator as the simpler ones in which PyTorch has written it."""
        if func in self._decomposing:
            return NotImplemented
        self._decomposing.append(func)
        try:
            with self:
                return operator_of(func).decompose(*args, **kwargs)
        finally:
            self._decomposing.pop()


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _fits(tape: Tape, number: int, tensor: Tensor) -> bool:
    """False for an `out=` tensor that has been resized."""
    return bool(tape.shape(number) == tensor.shape)
