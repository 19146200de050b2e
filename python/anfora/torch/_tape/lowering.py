"""Runs PyTorch's decompositions of one operator on fake tensors, down to calls that `crates/aten` lowers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.meta import STORED_AS, Meta
from anfora.torch._tape.operators import Operator, aten, has_complex, operator_of


class Unsupported(Exception):
    """What the compiler has no form of."""


class Ref(NamedTuple):
    """One of a fragment's tensors."""

    number: int


class Lifted(NamedTuple):
    """One of the call's numbers."""

    offset: int


class Record(NamedTuple):
    """`crates/aten/src/tape.rs` describes the fields."""

    operator: str
    arguments: list[tuple[str, Any]]
    results: list[int]
    kind: str
    grad: bool


@dataclass
class Fragment:
    """A short tape. Its first tensors are the operator's operands."""

    tensors: list[Meta] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    constants: list[tuple[int, Tensor]] = field(default_factory=list)
    # The tensor that each of the operator's results is.
    results: list[int] = field(default_factory=list)


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Lowering(_private.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.fragment = Fragment()
        # By `id`. The tensor is kept, so that its `id` is not reused.
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._owners: dict[int, Tensor] = {}
        self._decomposing: list[Operator] = []

    def paused(self) -> Any:
        """Lets operators reach the fake tensors without being recorded."""
        return (
            _private.pop_mode_temporarily() if _private.current_dispatch_mode() is self else torch.no_grad()
        )

    def define(self, tensor: Tensor) -> int:
        if tensor.dtype not in STORED_AS or tensor.layout != torch.strided:
            raise Unsupported(f"a tensor of type {tensor.dtype} and layout {tensor.layout}")
        self._numbers[id(tensor)] = len(self.fragment.tensors), tensor
        self._owners.setdefault(storage_of(tensor), tensor)
        self.fragment.tensors.append(Meta.of(tensor))
        return len(self.fragment.tensors) - 1

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            raise Unsupported("a tensor that is not an operand")
        return self._numbers[id(tensor)][0]

    def __torch_dispatch__(
        self,
        func: _private.OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(
            args[0], _private.FakeTensor
        ):
            constant = func(*args)
            self.fragment.constants.append((self.define(constant), args[0]))
            return constant
        if func is aten.as_strided.default:
            args, kwargs = self._in_whole_memory(*args, **kwargs), {}
        operator = operator_of(func)
        if not operator.takes(args, kwargs):
            return self.decompose(operator, args, kwargs)
        arguments = self.encode(operator.arguments(args, kwargs))
        result = operator.fake(*args, **kwargs)
        self.record(operator, arguments, tensors_in([args, list(kwargs.values())]), tensors_in(result))
        return result

    def decompose(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented
        if operator not in self._decomposing:
            self._decomposing.append(operator)
            with self:
                result = operator.decompose(*args, **kwargs)
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(
                f"{operator} on complex numbers" if has_complex(args, kwargs) else str(operator)
            )
        return result

    def encode(self, arguments: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        def encoded(value: Any) -> Any:
            if isinstance(value, Tensor):
                return Ref(self.number(value))
            return [encoded(item) for item in value] if type(value) in (tuple, list, torch.Size) else value

        return [(name, encoded(value)) for name, value in arguments]

    def record(
        self,
        operator: Operator,
        arguments: list[tuple[str, Any]],
        operands: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        if (
            not operator.writes
            and not operator.detaches
            and operands
            and outputs
            and outputs[0] is operands[0]
        ):
            return
        kind, results, changes_view = "fresh", [], getattr(operator, "changes_view", False)
        for output in outputs:
            known = self._numbers.get(id(output))
            if (
                known
                and operator.writes
                and not changes_view
                and self.fragment.tensors[known[0]].shape == output.shape
            ):
                kind = "write"
                results.append(known[0])
                continue
            if (
                operands
                and (changes_view or not operator.writes)
                and storage_of(output) == storage_of(operands[0])
            ):
                kind = "view"
            results.append(self.define(output))
        self.fragment.records.append(Record(operator.name, arguments, results, kind, torch.is_grad_enabled()))

    def _in_whole_memory(self, x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> list[Any]:
        """The arguments of `as_strided`, with all of the tensor's memory as the first."""
        owner = self._owners[storage_of(x)]
        meta, offset = Meta.of(owner), x.storage_offset() if storage_offset is None else storage_offset
        reach = Meta(tuple(size), tuple(stride), x.dtype, x.device).span + offset * x.dtype.itemsize
        if not meta.is_dense or reach > meta.span or x.is_conj() or x.is_neg() or x.dtype != owner.dtype:
            raise Unsupported("aten.as_strided.default beyond its tensor's elements")
        with self:
            return [owner.permute(meta.order).view(-1), size, stride, offset]
