"""What a call does besides its tape, which must be done or checked again where its Python is skipped."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from anfora.torch._run.cache import Cache
from anfora.torch._tape.call import Call
from anfora.torch._tape.sizes import Size

if TYPE_CHECKING:
    from anfora.torch._record.update import Update
    from anfora.torch._record.values import Peek


class Key(NamedTuple):
    """A random key has been drawn for this position among the numbers."""

    position: int


class Draw(NamedTuple):
    """A tensor has been drawn, by a function that is given the values of symbolic sizes."""

    tensor: Tensor
    again: Callable[[Callable[[Size], int]], Tensor]


class Expectation(NamedTuple):
    """Python has read a value. The call checks it, once it is among the numbers."""

    call: Call
    value: float
    peek: "Peek"


class Flag(NamedTuple):
    tensor: Tensor
    requires_grad: bool


class Leaf(NamedTuple):
    """A real tensor's hooks have been run."""

    tensor: Tensor


class Listing(NamedTuple):
    """An optimizer's parameters have been listed."""

    optimizer: Optimizer


class Step(NamedTuple):
    """A stock optimizer has stepped. The numbers of each of its parts start at these positions."""

    update: "Update"
    positions: list[int]


Action = Key | Draw | Expectation | Flag | Leaf | Listing | Step


def draw_keys(count: int, cache: Cache) -> list[Any]:
    """From PyTorch's generator, so that its state decides the masks. Each rank has its own."""
    offset = cache.ranks.rank if cache.ranks else 0
    draws = torch.rand(count, dtype=torch.float64, device="cpu").tolist()
    return [(draw * 2**53 + offset) % 2**53 for draw in draws]
