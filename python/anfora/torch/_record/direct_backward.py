"""Follows `loss.backward()` in the tree of calls at once, where it only gives real leaves new gradients."""

from collections.abc import Hashable
from operator import attrgetter

import torch
from torch import Tensor

from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.call import Call, Kind

HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def key_for(slot: int, retains_graph: bool) -> Hashable:
    return "backward", slot, retains_graph, torch.is_grad_enabled(), torch.get_default_dtype()


def note(start: Call, key: Hashable, end: Call) -> None:
    """A pass has gone from one call to the other. It is kept if it is a seed of ones and one piece."""
    is_one_piece = end.kind is Kind.GRAD and end.parent is not None and end.parent.parent is start
    if is_one_piece and all(call.kind is Kind.BORROW for call, _ in end.detail.variables):
        start.memo[key] = end, [slot for _, slot in end.detail.variables]


def follow(recorder: Recorder, key: Hashable) -> bool:
    """False, with nothing done, where the pass must be recorded step by step."""
    pending = recorder.pending
    if (
        not (known := pending.at.memo.get(key))
        or recorder.observer
        or recorder.rehearsal
        or recorder.is_eager
    ):
        return False
    end, slots = known
    leaves = list(map(pending.borrowed.__getitem__, slots))
    # Whoever keeps hooks on the node that accumulates a gradient holds the tensor too.
    if max(map(Tensor._use_count, leaves), default=1) > 1:
        return False
    if any(map(HOOKS[0], leaves)) or any(map(HOOKS[1], leaves)):
        return False
    for leaf in leaves:
        if recorder.grad_or_slot(leaf) is not None:
            return False
    pending.at, recorder.is_whole = end, False
    pending.grads.update(zip(map(id, leaves), zip(leaves, end.results, strict=True), strict=True))
    return True
