"""The record of a forward pass. `crates/aten/src/tape.rs` reads it, and describes its fields."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anfora._native import Error
from anfora.torch._sizes import spell

# The element type in which each of PyTorch's crosses into a compiled step.
STORED_AS = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16), torch.int32),
    **{t: t for t in (torch.bool, torch.int32, torch.int64)},
    **{t: t for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
}

Call = dict[str, Any]


class Tape:
    """Numbers fake tensors, lists the calls on them, and follows what autograd would have tracked."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.constants: list[tuple[int, Tensor]] = []
        self._numbers: dict[int, int] = {}
        self._first_numbers: dict[int, int] = {}
        # Each tensor as it was when it got its number, which also keeps its `id` from being reused.
        self._tensors: list[tuple[Tensor, torch.dtype, torch.Size]] = []
        # Views share their base's place in autograd's graph.
        self._roots: list[int] = []
        # For each root that requires a gradient, those from which it was computed.
        self._sources: dict[int, set[int]] = {}

    def number(self, tensor: Tensor) -> int | None:
        return self._numbers.get(id(tensor))

    def first_number(self, tensor: Tensor) -> int:
        return self._first_numbers[id(tensor)]

    def define(self, tensor: Tensor, view_of: int | None = None) -> int:
        """Gives a tensor a new number, even if it has one."""
        if tensor.dtype not in STORED_AS or tensor.layout != torch.strided:
            raise Error(f"tensors of type {tensor.dtype} and layout {tensor.layout} are not supported")
        number = self._numbers[id(tensor)] = len(self._tensors)
        self._first_numbers.setdefault(id(tensor), number)
        self._tensors.append((tensor, tensor.dtype, tensor.shape))
        self._roots.append(number if view_of is None else self._roots[view_of])
        return number

    def alias(self, tensor: Tensor, number: int) -> None:
        """Lets `tensor`, which has a number, stand for another from now on."""
        self._numbers[id(tensor)] = number

    def tensor(self, number: int) -> Tensor:
        return self._tensors[number][0]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, *_ in self._tensors]

    def shape(self, number: int) -> torch.Size:
        return self._tensors[number][2]

    def requires_grad(self, number: int) -> bool:
        return self._roots[number] in self._sources

    def is_leaf(self, number: int) -> bool:
        return not self._sources.get(self._roots[number])

    def track(self, number: int, sources: Iterable[int] = ()) -> None:
        """Notes that a tensor requires a gradient."""
        if self._tensors[number][1].is_floating_point:
            roots = (self._roots[source] for source in sources if self.requires_grad(source))
            self._sources.setdefault(self._roots[number], set()).update(roots)

    def root(self, number: int) -> int:
        return self._roots[number]

    def history(self, numbers: Iterable[int]) -> set[int]:
        """The roots that a gradient reaches from these tensors."""
        reached, pending = set(), [self._roots[number] for number in numbers]
        while pending:
            if (root := pending.pop()) not in reached and root in self._sources:
                reached.add(root)
                pending.extend(self._sources[root])
        return reached

    def to_json(self, **fields: Any) -> str:
        tensors = [
            {
                "dtype": str(dtype)[6:],
                "shape": list(map(spell, shape)),
                "requires_grad": self.requires_grad(at),
            }
            for at, (_, dtype, shape) in enumerate(self._tensors)
        ]
        constants = [number for number, _ in self.constants]
        tape = {"tensors": tensors, "calls": self.calls, "constants": constants, **fields}
        return json.dumps(tape, default=lambda size: {"size": spell(size)})

    def constant_bytes(self) -> list[bytes]:
        return [bytes_of(value) for _, value in self.constants]


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor lies in memory, and is optimised, as pairs of real numbers."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def bytes_of(tensor: Tensor) -> bytes:
    """The elements in row-major order, in the type in which they cross into a step."""
    flat = torch.empty(tensor.numel(), dtype=STORED_AS[tensor.dtype], device="cpu")
    return flat.copy_(tensor.detach().flatten()).view(torch.uint8).numpy().tobytes()


def memory_order(tensor: Tensor) -> list[int] | None:
    """The axes from the outermost in memory, or None if the elements overlap or leave gaps."""
    order = list(range(tensor.dim()))
    if not tensor.is_contiguous():
        order.sort(key=lambda axis: -tensor.stride()[axis])
    return order if tensor.permute(order).is_contiguous() else None
