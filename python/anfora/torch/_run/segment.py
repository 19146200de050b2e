"""A stretch of a tape that runs as one program."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anfora._native import Error, Spans
from anfora.torch import _private
from anfora.torch._run.cache import Cache
from anfora.torch._run.differentiable import Differentiable, Known
from anfora.torch._run.memory import Fitted
from anfora.torch._run.program import Bindings, Program, address_of, crosses_as_it_is
from anfora.torch._tape.call import Call, Kind
from anfora.torch._tape.encoding import Encoder
from anfora.torch._tape.meta import as_stored, as_words
from anfora.torch._tape.operators import READ_RESULTS
from anfora.torch._tape.rules import Made
from anfora.torch._tape.sizes import Size, Sizes
from anfora.torch._tape.tape import Tape, history

# The real tensor in each slot, as far as it is known.
Values = Any


@dataclass
class Run:
    """What one run of a tape is given besides its tensors."""

    numbers: list[Any]
    sizes: Sizes | None = None
    bindings: Bindings = ()
    # For each custom function whose backward pass is still to come, what puts it in PyTorch's graph.
    customs: dict[Call, Any] = field(default_factory=dict)
    ranks: Any = None

    def size(self, size: Size) -> int:
        assert self.sizes
        return self.sizes.evaluate(size, self.bindings)


class Conflict(Exception):
    """A tensor that is written shares its memory with another. Nothing has run."""


class Overlaps:
    """Tells whether the tensors that a tape has borrowed are as separate as it takes them to be."""

    def __init__(self, tape: Tape, slots: Sequence[int]) -> None:
        self._slots, self._metas = slots, [tape.metas[slot] for slot in slots]
        self._written = [slot in tape.writes for slot in slots]
        self._spans = Spans(
            [(meta.span, written) for meta, written in zip(self._metas, self._written, strict=True)]
        )
        self._is_static = all(meta.is_static for meta in self._metas)
        self._symbolic: dict[Bindings, Spans] = {}

    def spans(self, tensors: Sequence[Tensor], bindings: Bindings) -> Spans:
        spans = self._spans if self._is_static else self._symbolic.get(bindings)
        if spans is None:
            pairs = zip(self._metas, tensors, strict=True)
            sizes = (meta.span if meta.is_static else x.nbytes for meta, x in pairs)
            spans = self._symbolic[bindings] = Spans(list(zip(sizes, self._written, strict=True)))
        return spans

    def check(self, tensors: Sequence[Tensor], addresses: list[int], bindings: Bindings = ()) -> None:
        if self.spans(tensors, bindings).conflict(addresses) is not None:
            raise Conflict

    def check_values(self, values: Values, bindings: Bindings = ()) -> None:
        tensors = [values[slot] for slot in self._slots]
        self.check(tensors, list(map(address_of, tensors)), bindings)


def device_of(tape: Tape) -> torch.device:
    accelerators = {meta.device for meta in tape.metas.values() if meta.device.type != "cpu"}
    if len(accelerators) > 1:
        raise Error(f"a step on {' and '.join(sorted(map(str, accelerators)))} at once")
    return accelerators.pop() if accelerators else torch.device("cpu")


def saved_themselves(tape: Tape) -> set[int]:
    """The operands that PyTorch might save as they are. Of the others it saves a view or a copy."""
    calls = (call for call in tape.calls if call.kind is Kind.OPERATOR)
    return {
        slot
        for call in calls
        if call.rule.operator.base_name not in ("linear", "to", "_to_copy")
        and not any(output.made is Made.VIEW for output in call.rule.outputs)
        for slot in call.operands[call.rule.operator.base_name == "embedding" :]
    }


def _is_saved_result(tape: Tape, slot: int) -> bool:
    storage = tape.storages[slot]
    last = tape.writes.get(storage) or tape.makers[storage]
    return last.kind is Kind.OPERATOR and last.rule.operator.base_name in READ_RESULTS


class Segment:
    """`tracked` are the outputs, and the borrowed tensors that it writes, that go on in PyTorch's graph.

    A pure one leaves what it has borrowed as it is. One that is checkpointed keeps as little as it can.
    """

    def __init__(
        self, cache: Cache, tape: Tape, outputs: list[int], tracked: Collection[int], run: Run,
        varying: Collection[int], is_pure: bool, is_checkpointed: bool,
    ) -> None:  # fmt: skip
        self.tape, self.outputs = tape, outputs
        self.tracked = [slot for slot in outputs if slot in tracked]
        self.device = device = device_of(tape)
        metas = tape.metas

        def is_weight(slot: int) -> bool:
            """Its address is likely to stay, and the program may write to it."""
            is_written, meta = slot in tape.writes, metas[slot]
            can_lend = (
                not tracked
                and not (is_pure and is_written)
                and meta.is_static
                and crosses_as_it_is(meta, device)
            )
            return can_lend and (is_written or tape.makers[slot].detail.is_parameter)

        weights = list(filter(is_weight, tape.borrowed))
        inputs = [slot for slot in tape.borrowed if not is_weight(slot)]
        self.slots = inputs + weights
        names = {slot: tape.makers[slot].origin or f"tensor{at}" for at, slot in enumerate(self.slots)}
        encoder = Encoder(run.sizes, run.numbers, varying)
        # Quantised weights would otherwise be widened to four times their size at every call.
        words = {
            s: w for s in inputs if s not in tape.writes and s not in outputs and (w := metas[s].in_words())
        }
        self.packed = [(at, words[s], metas[s].order) for at, s in enumerate(inputs) if s in words]
        given = [words.get(s, metas[s]) for s in inputs]
        self.model = encoder.model(tape, inputs, weights, outputs, names, packed=words)
        self.taken = encoder.taken
        # The positions of the numbers for whose recorded values alone it holds.
        self.fixed = encoder.fixed + [encoder.taken[at] for at in self.model.pinned]

        self.overlaps = Overlaps(tape, self.slots)
        self._converted = [
            (at, meta.order) for at, meta in enumerate(given) if not crosses_as_it_is(meta, device)
        ]
        rewritten = [inputs[at] for at in self.model.written_inputs]
        self._rewritten = (
            [] if is_pure else [(at, s, s in tracked) for at, s in enumerate(rewritten, len(outputs))]
        )
        self.counted = (
            [] if is_pure else [s for s in self.slots if s in tape.counted_writes and s not in tracked]
        )
        collective = next(
            (c for c in tape.calls if c.kind is Kind.OPERATOR and c.rule.operator.is_collective), None
        )
        self._exchange = collective and collective.rule.operator.name
        self._share = collective and encoder.taken.index(collective.first_number)
        self.module: Differentiable | None = None
        results = [metas[slot].densely() for slot in outputs + rewritten]
        if tracked:
            if collective:
                raise Error("a sum over ranks beside a result that requires a gradient")
            self._copied = self.model.written_inputs
            places = {slot: at for at, slot in enumerate(inputs)}
            earlier = {
                at: history([n])
                for at, s in enumerate(outputs + rewritten)
                if s in tracked and (n := tape.node(s))
            }
            reach = {
                at: {places[n.slot] for n in nodes if n.call.kind is Kind.BORROW}
                for at, nodes in earlier.items()
            }
            reusable = {at for at, nodes in earlier.items() if not any(node.saves for node in nodes)}
            steady = [
                at
                for at, slot in enumerate(inputs)
                if tape.makers[slot].detail.is_parameter and slot not in tape.writes
            ]
            self.module = Differentiable(self.model, cache, device, given, results, reach, reusable, steady)
            self.module.recomputes, saved = is_checkpointed, saved_themselves(tape)
            self.module.saved_results = [
                at for at, slot in enumerate(outputs) if slot in tracked and _is_saved_result(tape, slot)
            ]
            self.module.viewed = [
                at for at, slot in enumerate(inputs) if slot not in saved and slot not in words
            ]
        else:
            target = cache.device(device)
            target = target.recomputing(0) if is_checkpointed and tape.covered else target
            target = target.with_peers() if collective else target
            self._program = Fitted(self.model.program, target, device, results, cache)

    @property
    def programs(self) -> list[Program]:
        return self.module.programs() if self.module else [self._program]

    @property
    def variables(self) -> list[int]:
        """The inputs that get a gradient."""
        return [self.slots[at] for at in self.module.variables(self.module.expected)] if self.module else []

    def reached_from(self, output: int) -> list[int]:
        """The inputs that get a gradient from one output."""
        assert self.module
        return [self.slots[at] for at in self.module.variables((self.outputs.index(output),))]

    @property
    def is_plain(self) -> bool:
        """Whether its program alone does all, on the tensors as they are."""
        return not (self.module or self._converted or self.packed or self._rewritten) and self._share is None

    def run(self, values: Values, run: Run, known: Known | None = None) -> None:
        tensors = list(map(values.__getitem__, self.slots))
        addresses, numbers = list(map(address_of, tensors)), list(map(run.numbers.__getitem__, self.taken))
        self.overlaps.check(tensors, addresses, run.bindings)
        for at, words, order in self.packed:
            tensors[at] = as_words(tensors[at], words, order)
            addresses[at] = address_of(tensors[at])
        if self.module:
            with torch.enable_grad():
                # The backward pass needs them as they are now.
                for at in self._copied:
                    tensors[at] = tensors[at].clone()
                outputs = self.module.apply(numbers, run.bindings, tensors, known)
        else:
            for at, order in self._converted:
                tensors[at] = as_stored(tensors[at], order, self.device)
                addresses[at] = address_of(tensors[at])
            among = (
                None
                if self._share is None
                else lambda: run.ranks.propose(self._share, self.tape, self._exchange)
            )
            outputs = self._program.run(numbers, run.bindings, addresses, among)
        for slot, output in zip(self.outputs, outputs, strict=False):
            values[slot] = output
        for at, slot, is_tracked in self._rewritten:
            with torch.set_grad_enabled(is_tracked):
                (values[slot] if is_tracked else values[slot].data).copy_(outputs[at])
        if self.counted:
            _private.increment_version(list(map(values.__getitem__, self.counted)))
