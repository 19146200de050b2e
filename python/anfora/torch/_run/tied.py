"""A large weight that several programs use, as a language model's embedding and its head do.

Autograd sums their gradients in place only if nothing else holds their memory, as the pool does. A new
block would fault in all its pages at every step.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch._run.pool import LEAST_BYTES
from anfora.torch._run.segment import Run, Values, saved_themselves
from anfora.torch._tape.tape import Tape

Step = Callable[[Values, Run], None]


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        """They come straight from programs, so nobody else has them."""
        given = [x for x in gradients if x is not None]
        add = Tensor.add if torch.is_grad_enabled() else Tensor.add_
        return functools.reduce(add, given) if given else None, None


def with_tied_weights(tape: Tape, steps: list[Step], tracked: Sequence[list[int]]) -> list[Step]:
    """`tracked` has, for each step, the slots that its programs give a gradient."""
    counts, excluded = Counter(x for own in tracked for x in own), {*saved_themselves(tape), *tape.writes}
    tied = {
        slot: count
        for slot in tape.borrowed
        if (count := counts[slot]) > 1 and slot not in excluded and tape.metas[slot].span >= LEAST_BYTES
    }
    users = [[slot for slot in own if slot in tied] for own in tracked]

    def run_all(values: Values, run: Run) -> None:
        weights = {slot: values[slot] for slot in tied}
        with torch.enable_grad():
            aliases = {slot: list(_FanOut.apply(weights[slot], count)) for slot, count in tied.items()}
        for step, own in zip(steps, users, strict=True):
            values.update({slot: aliases[slot].pop() for slot in own})
            try:
                step(values, run)
            finally:
                values.update(weights)

    return [run_all] if tied else steps
