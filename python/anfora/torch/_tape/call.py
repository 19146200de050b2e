"""The calls that have been recorded, which form a tree: a branch in the Python code is a branch here."""

import enum
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from anfora.torch._tape.meta import Meta
from anfora.torch._tape.sizes import Size

if TYPE_CHECKING:
    from anfora.torch._tape.rules import Rule


class Kind(enum.Enum):
    # The start of every tape.
    ROOT = enum.auto()
    # A real tensor is met for the first time.
    BORROW = enum.auto()
    OPERATOR = enum.auto()
    # A tensor starts to require a gradient.
    WATCH = enum.auto()
    # The results of a custom autograd function take their place in autograd's graph.
    CUSTOM = enum.auto()
    # A part of a backward pass.
    GRAD = enum.auto()
    # The start or the end of a checkpoint, as its detail tells.
    CHECKPOINT = enum.auto()


class Blank:
    """Stands in a call's arguments for what may be another each time."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


TENSOR, INTEGER, REAL = Blank("tensor"), Blank("integer"), Blank("real")


class Exact(NamedTuple):
    """A number that is part of the call. Unlike a number, it equals neither an integer nor the other zero."""

    text: str
    kind: type


def fill(
    value: Any, tensor: Callable[[], Any], number: Callable[[], Any], size: Callable[[Size], Any]
) -> Any:
    """Arguments with their blanks filled in, in order."""
    if value is TENSOR:
        return tensor()
    if value is INTEGER or value is REAL:
        return number()
    if type(value) is tuple:
        return [fill(item, tensor, number, size) for item in value]
    if type(value) is Size:
        return size(value)
    return value.kind(value.text) if type(value) is Exact else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


# A node of autograd's graph: the tensor in this slot, as it is just after this call.
Name = tuple["Call", int]


class Borrowed(NamedTuple):
    meta: Meta
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool


class Custom(NamedTuple):
    """The operands are the function's results, as its forward pass gave them, and then its inputs."""

    name: str
    is_differentiable: tuple[bool, ...]


class Grad(NamedTuple):
    """The operands are a gradient for each of `outputs`, and the results those of `variables`."""

    outputs: tuple[Name, ...]
    variables: tuple[Name, ...]
    # Whether gradients stop at the variables, since other parts go on from there.
    is_partial: bool
    retains_graph: bool


class Call:
    """Tensors are numbered by slot, and Python's numbers by position, from the start of the tape."""

    __slots__ = (
        "backward", "depth", "detail", "first_number", "following", "grad", "kind", "memo", "numbers",
        "operands", "origin", "parent", "results", "rule", "site", "slots", "storages", "varies",
    )  # fmt: skip
    rule: "Rule"

    def __init__(self, parent: "Call | None" = None, kind: Kind = Kind.ROOT, detail: Any = None) -> None:
        self.parent, self.kind, self.detail = parent, kind, detail
        self.depth: int = parent.depth + 1 if parent else 0
        # How many slots there are after it.
        self.slots: int = parent.slots if parent else 0
        self.following: dict[Any, Any] = {}
        # What has been worked out about the tape that ends here.
        self.memo: dict[Any, Any] = {}
        self.operands: tuple[int, ...] = ()
        self.results: tuple[int, ...] = ()
        # The slots that own the operands' memory.
        self.storages: tuple[int, ...] = ()
        self.grad, self.origin = False, ""
        self.first_number = 0
        # Its numbers as they first were, and which of them have since been others.
        self.numbers: tuple[Any, ...] = ()
        self.varies: set[int] | None = None
        self.site: Any = None
        # For a custom function in an export: the slots of its gradients, the calls, and their results.
        self.backward: tuple[list[int], list[Call], list[int | None]] | None = None

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def back_to(self, depth: int) -> Iterator["Call"]:
        """This call and those before it, down to the one after that depth."""
        call: Call | None = self
        while call and call.depth > depth:
            yield call
            call = call.parent


def borrow_call(slot: int, meta: Meta, requires_grad: bool) -> Call:
    """Borrows what an earlier program has made."""
    call = Call(None, Kind.BORROW, Borrowed(meta, requires_grad, False, False))
    call.results = (slot,)
    return call
