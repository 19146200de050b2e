"""Shares an optimizer's state out among ranks. `crates/anfora/src/ranks/shards.rs` says how.

The optimizer gets this rank's part of each parameter, as a vector, in that parameter's place.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from anfora._native import Error, TorchProcessGroup, shard_layout
from anfora.torch._record.algorithms import algorithm_of
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.meta import DTYPES
from anfora.torch._tape.operators import Intrinsic
from anfora.torch._tape.rules import Refusal

_NAMES = {dtype: name for name, dtype in DTYPES.items() if dtype.is_floating_point}
_PREFIX = "intrinsic shards"


def check_optimizer(optimizer: Optimizer) -> None:
    if algorithm_of(optimizer) is None:
        raise Error(
            "`shard=True` needs an optimizer that is known to update each element by itself: SGD, Adam, "
            f"AdamW, RMSprop, Adagrad or FTRL, and not {type(optimizer).__name__}"
        )


def common_words(name: str) -> list[str]:
    """What must be the same on all ranks, in the name of a step's exchange."""
    return name.split()[3:] if name.startswith(_PREFIX) else []


@functools.cache
def _operator(words: tuple[int, ...], sizes: tuple[int, ...]) -> Intrinsic:
    def results(_: float, __: float, loss: Tensor, *rest: Tensor) -> list[Tensor]:
        buffers, gradients = rest[: words[2]], rest[words[2] :]
        parts = [dx.new_empty(size) for dx, size in zip(gradients, sizes, strict=False)]
        return [*map(torch.empty_like, (loss, *buffers)), *parts, loss.new_empty((), dtype=torch.float32)]

    operator = Intrinsic(" ".join(map(str, (_PREFIX, *words))), results)
    operator.is_collective = True
    return operator


class Shards:
    def __init__(self, group: Any, process_group: TorchProcessGroup, optimizer: Optimizer) -> None:
        self._group, self._process_group = group, process_group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        listed = [p for each in optimizer.param_groups for p in each["params"]]
        self._listed, self._flags = listed, [p.requires_grad for p in listed]
        # In the order in which a backward pass usually reaches them, each with its number in a `state_dict`.
        self._numbers = [at for at, p in enumerate(listed) if p.requires_grad][::-1]
        self.wholes = [listed[at] for at in self._numbers]
        if unfit := [p.dtype for p in self.wholes if p.dtype not in _NAMES]:
            raise Error(f"`shard=True` takes no parameter of {unfit[0]}")
        tensors = [(_NAMES[p.dtype], p.numel()) for p in self.wholes]
        self._buckets, ranges = shard_layout(tensors, self._rank, self._ranks)
        self._ranges = [slice(*pair) for pair in ranges]
        self.parts = [self._part(at, p) for at, p in enumerate(self.wholes)]
        replacements = dict(zip(self.wholes, self.parts, strict=True))
        for each in optimizer.param_groups:
            each["params"] = [replacements.get(p, p) for p in each["params"]]
        for at, (whole, part) in enumerate(replacements.items()):
            if whole in optimizer.state:
                optimizer.state[part] = self._cut(at, optimizer.state.pop(whole))
        optimizer.register_step_pre_hook(self._require_gradients)
        optimizer.register_state_dict_post_hook(self._made_whole)
        optimizer.register_load_state_dict_pre_hook(self._cut_all)

    def _require_gradients(self, *_: Any) -> None:
        """Any other backward pass gives them to the parameters, which the optimizer no longer holds."""
        if all(part.grad is None for part in self.parts):
            raise Error("an optimizer whose state is shared out serves only the step that has done so")

    def _part(self, at: int, whole: Tensor) -> Tensor:
        return whole.detach().flatten()[self._ranges[at]].clone()

    def _cut(self, at: int, state: dict[str, Any]) -> dict[str, Any]:
        slots = {name: x for name, x in state.items() if isinstance(x, Tensor) and name != "step"}
        for name, x in slots.items():
            if x.shape != (shape := self.wholes[at].shape):
                raise Error(f"`{name}` has the shape {tuple(x.shape)}, and its parameter {tuple(shape)}")
        return state | {name: self._part(at, x) for name, x in slots.items()}

    def _cut_all(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        positions = {number: at for at, number in enumerate(self._numbers)}
        states = {n: self._cut(positions[n], x) if n in positions else x for n, x in saved["state"].items()}
        return saved | {"state": states}

    def _made_whole(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        states = saved["state"]
        self._process_group.meet(repr([(number, *states.get(number, ())) for number in self._numbers]))
        for whole, own, number in zip(self.wholes, self._ranges, self._numbers, strict=True):
            for name, part in states.get(number, {}).items():
                if isinstance(part, Tensor) and part.ndim:
                    joined = part.new_zeros(whole.numel())
                    joined[own] = part
                    dist.all_reduce(joined, group=self._group)
                    states[number] = states[number] | {name: joined.view(whole.shape)}
        return saved

    def check(self, optimizer: Optimizer) -> None:
        count = sum(len(each["params"]) for each in optimizer.param_groups)
        if count != len(self._listed) or [p.requires_grad for p in self._listed] != self._flags:
            raise Error(
                "with `shard=True`, the parameters that are trained cannot change after the first step"
            )

    def reduce_scatter(self, recorder: Recorder, loss: Tensor, buffers: list[Tensor]) -> list[Tensor]:
        """Moves the parameters' gradients into their parts'. Gives the loss, the buffers and the norm."""
        found, held = ([recorder.grad_of(x) for x in group] for group in (self.wholes, self.parts))
        unused = [at for at, pair in enumerate(zip(found, held, strict=True)) if pair[0] is pair[1] is None]
        operands = [1.0, 1.0, loss, *buffers, *_or_zeros(found, self.wholes)]
        operands += _or_zeros(held, self.parts) if any(x is not None for x in held) else []
        words = self._rank, self._ranks, len(buffers), len(found), *unused
        results = recorder.operate(_operator(words, tuple(map(len, self.parts))), [operands], {})
        if type(results) is Refusal:
            raise Error(f"ranks cannot sum {results.what}")
        for at, (whole, part) in enumerate(zip(self.wholes, self.parts, strict=True)):
            recorder.set_grad(whole, None)
            recorder.set_grad(part, None if at in unused else results[1 + len(buffers) + at])
        return [*results[: 1 + len(buffers)], results[-1]]

    def refresh(self) -> None:
        """A parameter may have been replaced since the last update."""
        for whole, own, part in zip(self.wholes, self._ranges, self.parts, strict=True):
            part.copy_(whole.detach().flatten()[own])

    @torch.no_grad()
    def all_gather(self) -> None:
        for members in self._buckets:
            sizes = [self.wholes[at].numel() for at in members]
            own, share = torch.cat([self.parts[at] for at in members]), -(-sum(sizes) // self._ranks)
            bucket = own.new_empty(share * self._ranks)
            own = torch.cat([own, own.new_zeros(share - len(own))])
            try:
                self._group.allgather([list(bucket.view(self._ranks, share))], [own]).wait()
            except RuntimeError as cause:
                advice = "the ranks must start again from a checkpoint"
                raise Error(f"rank {self._rank} has lost touch with the others: {cause}; {advice}") from cause
            for at, values in zip(members, bucket[: sum(sizes)].split(sizes), strict=True):
                self.wholes[at].copy_(values.view(self.wholes[at].shape))


def _or_zeros(gradients: list[Tensor | None], likes: list[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(x) if dx is None else dx.to_dense() for dx, x in zip(gradients, likes, strict=True)
    ]
