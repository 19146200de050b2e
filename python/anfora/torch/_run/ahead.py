"""Works out the gradients of a module's own loss in its forward pass, ahead of `backward`.

Both passes are then one program, as in `train_step`: it skips padding, keeps no activations, and never holds
all of a language model's logits. Autograd's graph is as usual. Its nodes hand the gradients out if they are
reached as was foreseen, and else compute what is asked for from their inputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._run.cache import Cache
from anfora.torch._run.segment import Run, Segment, Values
from anfora.torch._run.unread import Unread, alias_of, blank
from anfora.torch._tape.call import Call, Grad, Kind, borrow_call
from anfora.torch._tape.sizes import Size
from anfora.torch._tape.tape import Tape

# After gradients that have gone unused, this many runs do without. It doubles each time in a row.
_FIRST_PAUSE = 8


class Ahead:
    """Stands for the last segment or two of a plan, whose calls `tape` has.

    If they are a `head`, whose inputs are cheap to copy, their largest outputs are left out of the program.
    """

    def __init__(
        self, cache: Cache, tape: Tape, segments: list[Segment], loss: int, is_head: bool,
        make_segment: Callable[[Tape, list[int]], Segment],
    ) -> None:  # fmt: skip
        self._cache, self.segments = cache, segments
        self._unread = unread = _largest_outputs(segments) if is_head else []
        self._is_unused, self._is_read, self._pause, self._next_pause = False, False, 0, _FIRST_PAUSE
        self._borrowed, self._loss_meta = list(tape.borrowed), tape.metas[loss]
        self._seed = 1 + max(tape.metas)
        tape.add(borrow_call(self._seed, tape.metas[loss], False))
        # For each segment, the outputs that get a gradient, and the slot of each variable's.
        self._passes: list[tuple[tuple[int, ...], dict[int, int]]] = []
        seeds = {loss: self._seed}
        for segment in reversed(segments):
            assert segment.module
            seeded = tuple(at for at, slot in enumerate(segment.outputs) if slot in seeds)
            variables = [segment.slots[at] for at in segment.module.variables(seeded)]
            seeds = _add_gradients(tape, {x: seeds[x] for x in segment.outputs if x in seeds}, variables)
            self._passes.insert(0, (seeded, seeds))
        outputs = [slot for segment in segments for slot in segment.outputs if slot not in unread]
        outputs += [dx for _, found in self._passes for x, dx in found.items() if x not in unread]
        self.segment = make_segment(tape, outputs)
        self.watched = {segment: _watched(segment) for segment in segments}

    def _is_due(self) -> bool:
        if self._is_unused:
            self._is_unused, self._pause, self._next_pause = False, self._next_pause, 2 * self._next_pause
        self._pause = max(self._pause - 1, 0)
        return not (self._pause or self._is_read or self._cache.saves_nothing)

    def note_use(self) -> None:
        self._is_unused, self._next_pause = False, _FIRST_PAUSE

    def run(self, values: Values, run: Run) -> None:
        if not self._is_due():
            for segment in self.segments:
                segment.run(values, run)
            return
        made = {slot: values[slot] for slot in self._borrowed}
        # An optimizer may have changed them by the time that an output is read.
        copies = {slot: x.detach().clone() for slot, x in made.items() if self._unread}
        made[self._seed] = self._loss_meta.empty().fill_(1)
        self.segment.run(made, run)
        self._is_unused = True
        foresight, aliases = _Foresight(self, functools.partial(self._read, copies, run)), dict[int, Tensor]()
        for segment, (seeded, gradients) in zip(self.segments, self._passes, strict=True):
            for slot in (slot for slot in segment.outputs if slot in self._unread):
                meta = segment.tape.metas[slot]
                shape = [size if isinstance(size, int) else run.size(Size(size)) for size in meta.shape]
                made[slot] = blank(shape, meta.dtype, meta.device)
                if dx := self._passes[-1][1].get(slot):
                    made[dx] = blank(shape, meta.dtype, meta.device)
            own = {slot: aliases[slot] if slot in aliases else values[slot] for slot in segment.slots}
            found = {x: made.pop(dx) for x, dx in gradients.items()}
            blanks = {slot: aliases[slot] for slot in segment.slots if slot in aliases}
            outputs = list(map(made.pop, segment.outputs))
            segment.run(own, run, _Known(foresight, segment, seeded, outputs, found, blanks))
            for slot in segment.outputs:
                with torch.enable_grad():
                    if slot in self._unread:
                        aliases[slot] = alias_of(own[slot])
                        own[slot] = Unread.of(own[slot], functools.partial(foresight.read, slot))
                values[slot] = own.pop(slot)

    def _read(self, values: dict[int, Tensor], run: Run) -> dict[int, Tensor]:
        self._is_read = True
        with torch.inference_mode(False):
            for segment in self.segments:
                if any(slot not in values for slot in self._unread):
                    segment.run(values, run)
        found = {slot: values[slot].detach() for slot in self._unread}
        values.clear()
        return found


def _largest_outputs(segments: list[Segment]) -> list[int]:
    counts = {slot: segment.tape.metas[slot].count for segment in segments for slot in segment.tracked}
    # The gradient of one that is handed on stays blank, so no other may be added to it.
    is_alone = len(segments) == 1 or len(segments[0].tracked) == 1
    return [slot for slot, count in counts.items() if is_alone and count == max(counts.values())]


def _watched(segment: Segment) -> list[int]:
    """The positions of the inputs that it does more with than look up rows in them."""
    calls = (call for call in segment.tape.calls if call.kind is Kind.OPERATOR)
    used = {x for call in calls for x in call.operands[call.rule.operator.base_name == "embedding" :]}
    return [at for at, slot in enumerate(segment.slots) if slot in used]


def _add_gradients(tape: Tape, seeds: dict[int, int], variables: list[int]) -> dict[int, int]:
    """Continues a tape with a piece of the backward pass. Gives the slot of each variable's gradient."""
    outputs, ends = (
        [node.name for slot in slots if (node := tape.node(slot))] for slots in (seeds, variables)
    )
    call = Call(None, Kind.GRAD, Grad(tuple(outputs), tuple(ends), is_partial=True, retains_graph=True))
    call.depth, call.slots = 1 + max(call.depth for call in tape.calls), 1 + max(tape.metas)
    call.operands, call.origin = tuple(seeds.values()), outputs[0][0].origin
    call.results = tuple(call.new_slot() for _ in variables)
    tape.add(call)
    return dict(zip(variables, call.results, strict=True))


class _Foresight:
    """What the nodes of one run share."""

    def __init__(self, ahead: Ahead, compute: Callable[[], dict[int, Tensor]]) -> None:
        self.ahead, self._compute = ahead, compute
        self.unread: dict[int, Tensor] | None = None
        # The loss's own gradient, and those that the last node has handed on, each with its version.
        self.scale = 1.0
        self.passed: dict[int, tuple[Tensor, int]] = {}

    def read(self, slot: int) -> Tensor:
        self.unread = self.unread or self._compute()
        return self.unread[slot]


class _Known:
    """The outputs and the gradients of one node. Each is handed out once."""

    def __init__(
        self, foresight: _Foresight, segment: Segment, seeded: tuple[int, ...], outputs: Sequence[Tensor],
        gradients: dict[int, Tensor], blanks: dict[int, Tensor],
    ) -> None:  # fmt: skip
        """`blanks` are its inputs that have no values yet."""
        self._foresight, self._segment, self._seeded = foresight, segment, seeded
        self.outputs, self._gradients, self._blanks = outputs, gradients, blanks
        self.watched = [at for at in foresight.ahead.watched[segment] if segment.slots[at] not in blanks]

    def gradients(self, seeds: dict[int, Tensor], inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """None if these are not the seeds that were foreseen. The node's inputs then have their values."""
        foresight, gradients, self._gradients = self._foresight, self._gradients, {}
        if not (gradients and tuple(seeds) == self._seeded and self._accepts(seeds)):
            for slot, alias in self._blanks.items():
                alias.data = foresight.read(slot)
            return None
        if foresight.scale != 1 and (
            own := [dx for slot, dx in gradients.items() if slot not in self._blanks]
        ):
            _private.foreach_mul_(own, foresight.scale)
        if self._segment is (first := foresight.ahead.segments[0]):
            foresight.ahead.note_use()
        # A hook may change a gradient through `data`, which leaves its version alone.
        elif not any(x.grad_fn and x._backward_hooks for x in inputs):
            foresight.passed = {x: (dx, dx._version) for x, dx in gradients.items() if x in first.outputs}
        return list(gradients.values())

    def _accepts(self, seeds: dict[int, Tensor]) -> bool:
        foresight = self._foresight
        passed, foresight.passed = foresight.passed, {}
        if torch.is_grad_enabled():
            return False
        if self._segment is not foresight.ahead.segments[-1]:
            pairs: list[Any] = [(passed.get(self._segment.outputs[at]), seed) for at, seed in seeds.items()]
            return all(known and known[0] is seed and known[1] == seed._version for known, seed in pairs)
        (seed,) = seeds.values()
        # Whoever has read an output may watch its gradient too.
        is_watched = foresight.unread or torch.is_anomaly_enabled()
        if (self._blanks and is_watched) or not _private.has_storage(seed):
            return False
        foresight.scale = seed.item()
        return True
