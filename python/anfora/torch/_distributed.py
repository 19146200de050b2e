"""Training on the ranks of a torch.distributed process group."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from anfora._native import Error, TorchTeam
from anfora.torch._nested import flatten, unflatten
from anfora.torch._step import Variant


class _Group:
    """The `Collective` of a process group, whose own threads move the data within its own time limit."""

    def __init__(self, group: Any) -> None:
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self._group = group
        self._away: deque[Any] = deque()

    def start_sum(self, vector: ArrayLike) -> None:
        self._away.append(self._group.allreduce([torch.from_numpy(np.asarray(vector))]))

    def finish_sum(self) -> None:
        self._away.popleft().wait()


class Ranks:
    def __init__(self, group: Any, module: nn.Module, optimizer: Optimizer) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise Error(f"`process_group` must be a group that this process is in, but is {group!r}")
        self._group, self._module, self._optimizer = group, module, optimizer
        self.rank = dist.get_rank(group)
        self._team = TorchTeam(_Group(group))
        self._calls = 0
        # Those of this call, and of the last that had any. BatchNorm needs two.
        self._rows, self._usual_rows = 0, 2
        # Whether the native step has taken over, and so answers to the other ranks.
        self._has_proposed = False

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        yield from self._module.named_parameters()
        yield from self._module.named_buffers()
        for at, parameter in enumerate(p for group in self._optimizer.param_groups for p in group["params"]):
            name = names.get(id(parameter), f"parameter {at}")
            if id(parameter) not in names:
                yield name, parameter
            for key, value in sorted(self._optimizer.state.get(parameter, {}).items()):
                if isinstance(value, Tensor):
                    yield f"{name}.{key}", value

    def follow_first_rank(self) -> None:
        """Takes rank 0's parameters, buffers and optimizer state."""
        state = list(self._state())
        for name, tensor in state:
            if tensor.device.type != "cpu":
                why = f"ranks can train together only on CPUs, but `{name}` is on {tensor.device}"
                self._team.refuse(why)
                raise Error(why)
        self._team.meet(repr([(name, x.dtype, x.shape, x.stride()) for name, x in state]))
        for name, tensor in state:
            dense = tensor.detach().contiguous()
            try:
                dist.broadcast(dense.view(-1).view(torch.uint8), group=self._group, group_src=0)
            except RuntimeError as cause:
                raise Error(f"rank {self.rank} did not get `{name}` from rank 0: {cause}") from cause
            if not tensor.is_contiguous() and not torch.equal(tensor, dense):
                tensor.detach().copy_(dense)

    def step(self, take: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `take`, which calls `propose` unless it fails first. The other ranks hear of either."""
        if not self._calls:
            # A checkpoint may have been loaded since the step was made.
            self.follow_first_rank()
        self._has_proposed = False
        try:
            inputs: list[Tensor] = []
            outline = flatten((args, kwargs), inputs)
            self._rows = next((len(x) for x in inputs if x.ndim), 1)
            self._usual_rows = self._rows or self._usual_rows
            if not self._rows:
                args, kwargs = unflatten(outline, map(self._stand_in, inputs))
            result = take(args, kwargs)
        except Exception as why:
            if not self._has_proposed:
                self._team.refuse(f"{type(why).__name__}: {why}")
            raise
        self._calls += 1
        return result if self._rows else _emptied(result)

    def _stand_in(self, x: Tensor) -> Tensor:
        """Many models take no empty batch, and its capture would train nothing. Zeros count for no rows."""
        return x.new_zeros(self._usual_rows, *x.shape[1:]) if x.ndim and not len(x) else x

    def propose(self, variant: Variant) -> tuple[TorchTeam, int, int, int]:
        self._has_proposed = True
        # Python values that a capture has fixed may differ from rank to rank, and its graph with them.
        fixed = variant.kind, [assumption.value for assumption in variant.capture.assumptions]
        return self._team, self._calls, self._rows, 0 if self._calls else zlib.crc32(repr(fixed).encode())


def _emptied(result: Any) -> Any:
    """The loss, which is the other ranks', with no element in any other output."""
    outputs: list[Tensor] = []
    outline = flatten(result, outputs)
    return unflatten(outline, iter([outputs[0], *(torch.atleast_1d(x)[:0] for x in outputs[1:])]))
