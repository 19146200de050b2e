"""Hands a tape to the compiler. `crates/aten/src/tape.rs` describes the JSON."""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from anfora._native import TorchModel
from anfora.torch._tape.call import Call, Kind, Name
from anfora.torch._tape.control import Body
from anfora.torch._tape.lowering import Lifted, Ref
from anfora.torch._tape.meta import Meta, bytes_of
from anfora.torch._tape.operators import ARGUMENT
from anfora.torch._tape.sizes import Sizes, spell

if TYPE_CHECKING:
    from anfora.torch._tape.rules import Rule
    from anfora.torch._tape.tape import Tape

Json = dict[str, Any]


def _is_argument(call: Call) -> bool:
    return call.kind is Kind.OPERATOR and call.rule.operator is ARGUMENT


class Encoder:
    """`numbers` are those of the recording. The ones at the positions `varying` become an input."""

    def __init__(
        self, sizes: Sizes | None, numbers: Sequence[Any] = (), varying: Collection[int] | None = None
    ) -> None:
        self._sizes, self._numbers, self._varying = sizes, numbers, varying
        # The position of each number that the program takes, and of each that it has been given for good.
        self.taken: list[int] = []
        self.fixed: list[int] = []
        self._tensors: list[Json] = []
        self._ids: dict[Hashable, int] = {}
        self._constants: list[tuple[int, bytes]] = []

    def _define(self, key: Hashable, meta: Meta, requires_grad: bool) -> int:
        shape, dtype = [*map(spell, meta.shape), *[2] * meta.dtype.is_complex], meta.dtype
        self._ids[key] = len(self._tensors)
        self._tensors.append(
            {
                "dtype": str(dtype)[6:],
                "shape": shape,
                "requires_grad": requires_grad and meta.is_differentiable,
            }
        )
        return self._ids[key]

    def _take(self, position: int) -> int:
        self.taken.append(position)
        return len(self.taken) - 1

    def _argument(self, value: Any, ids: Sequence[int], first_number: int) -> Any:
        if type(value) is Ref:
            return {"tensor": ids[value.number]}
        if type(value) is Lifted:
            position = first_number + value.offset
            recorded = self._argument(self._numbers[position], (), 0)
            if self._varying and position in self._varying:
                return {"number": self._take(position), "recorded": recorded}
            self.fixed.append(position)
            return recorded
        if type(value) is Body:
            return {"body": self._body(value)}
        if isinstance(value, tuple | list):
            return [self._argument(item, ids, first_number) for item in value]
        if isinstance(value, float | torch.SymFloat) or (
            isinstance(value, int) and not -(2**63) <= value < 2**63
        ):
            return {"real": repr(float(value))}
        if isinstance(value, complex):
            return {"complex": [repr(value.real), repr(value.imag)]}
        if isinstance(value, torch.SymInt):
            return {"size": spell(value)}
        if isinstance(value, torch.SymBool):
            return bool(value)
        return value if value is None or isinstance(value, int) else str(value)

    def _body(self, body: Body) -> Json:
        outer, calls = (self._numbers, self._varying, self.fixed), list[Json]()
        ids = [self._define(None, meta, True) for meta in body.metas]
        for rule, operands, results, numbers, _, origin in body.calls:
            self._numbers, self._varying, self.fixed = numbers, None, []
            known = {
                at: ids[own]
                for at, own in [*enumerate(operands), *zip(rule.fragment.results, results, strict=True)]
            }
            call = Call()
            call.origin = origin
            calls += self._operator(rule, known, call, True)
        self._numbers, self._varying, self.fixed = outer
        return {
            "parameters": ids[: body.parameters],
            "calls": calls,
            "results": [ids[at] for at in body.results],
        }

    def _operator(self, rule: "Rule", known: dict[int, int], call: Call, is_tracked: bool) -> list[Json]:
        """`known` has the ids of the fragment's operands and results."""
        fragment = rule.fragment
        ids = [
            known[at] if at in known else self._define(None, meta, is_tracked)
            for at, meta in enumerate(fragment.tensors)
        ]
        self._constants += [(ids[at], bytes_of(value)) for at, value in fragment.constants]
        has_key = rule.is_keyed and self._varying is not None
        key = self._take(call.first_number + len(call.numbers)) if has_key else None
        return [
            {
                "operator": record.operator,
                "arguments": [
                    (name, self._argument(x, ids, call.first_number)) for name, x in record.arguments
                ],
                "results": [ids[at] for at in record.results],
                "kind": record.kind,
                "grad": record.grad,
                "origin": call.origin,
                "key": key,
            }
            for record in fragment.records
        ]

    def alone(self, rule: "Rule", numbers: Sequence[Any], varies: bool = False) -> TorchModel:
        """One operator, whose operands are the inputs."""
        fragment, self._numbers = rule.fragment, numbers
        self._varying = range(len(numbers)) if varies or rule.operator.always_varies else None
        count = rule.operand_count
        known = {at: self._define(at, meta, False) for at, meta in enumerate(fragment.tensors[:count])}
        calls = self._operator(rule, known, Call(), False)
        inputs = [
            {"tensor": at, "order": list(range(len(self._tensors[at]["shape"])))} for at in range(count)
        ]
        return self._model(calls, inputs, [], [], [])

    def model(
        self, tape: "Tape", inputs: Iterable[int], weights: Iterable[int], results: Iterable[int],
        names: dict[int, str], is_contiguous: bool = False, packed: Collection[int] = (),
    ) -> TorchModel:  # fmt: skip
        """Each tensor lies in memory as its strides say, unless inputs and results must be contiguous.

        The `packed` inputs are bytes that come four to a word.
        """
        tracked = {tape.roots[slot] for _, slot in tape.named}
        for slot, meta in tape.metas.items():
            self._define(slot, meta, tape.roots[slot] in tracked)
        watched: dict[Call, set[int]] = defaultdict(set)
        for grad in tape.covered:
            for call, slot in grad.detail.outputs + grad.detail.variables:
                watched[call].add(slot)
        inner = {call for outer in tape.calls if outer.backward for call in outer.backward[1]}

        def records(calls: Iterable[Call]) -> list[Json]:
            found = []
            for call in calls:
                if call.backward:
                    found += self._custom(tape, call, records(call.backward[1]))
                else:
                    found += self._call(
                        tape, call, any(tape.roots[slot] in tracked for slot in call.operands)
                    )
                found += (self._watch(tape, (call, slot)) for slot in sorted(watched.get(call, ())))
            return found

        def placed(slot: int, keeps_order: bool) -> Json:
            meta = tape.metas[slot]
            order = meta.order if keeps_order else list(range(len(meta.shape)))
            order += [len(order)] * meta.dtype.is_complex
            trainable = (tape.makers[slot], slot) in tape.named
            return {
                "name": names.get(slot, ""),
                "tensor": self._ids[slot],
                "order": order,
                "trainable": trainable,
                "packed": slot in packed,
            }

        calls = records(call for call in tape.calls if call not in inner)
        given, made = ([placed(slot, not is_contiguous) for slot in slots] for slots in (inputs, results))
        guards = self._sizes.guards_on_lengths() if self._sizes else []
        return self._model(calls, given, [placed(slot, True) for slot in weights], made, guards)

    def _record(
        self, operator: str, call: Call, results: Sequence[Hashable], kind: str, **arguments: Any
    ) -> Json:
        def argument(value: Any) -> Any:
            return value if isinstance(value, bool) else [{"tensor": self._ids[key]} for key in value]

        return {
            "operator": operator,
            "arguments": [(name, argument(value)) for name, value in arguments.items()],
            "results": [self._ids[key] for key in results],
            "kind": kind,
            "grad": call.grad,
            "origin": call.origin,
        }

    def _watch(self, tape: "Tape", name: Name) -> Json:
        call, slot = name
        self._define(name, tape.metas[slot], True)
        is_written = tape.makers[slot] is not call and tape.roots[slot] == slot
        return self._record("autograd.watch", call, [name], "fresh", x=[slot], is_written=is_written)

    def _call(self, tape: "Tape", call: Call, is_tracked: bool) -> list[Json]:
        match call.kind:
            case Kind.OPERATOR:
                known = {at: self._ids[slot] for at, slot in enumerate(call.operands)}
                known |= {
                    at: self._ids[slot]
                    for at, slot in zip(call.rule.fragment.results, call.results, strict=True)
                }
                return self._operator(call.rule, known, call, is_tracked and call.grad)
            case Kind.WATCH:
                return [self._record("detach.default", call, call.results, "view", x=call.operands)]
            case Kind.CUSTOM:
                # Python runs its backward pass, so here its results have no history.
                pairs = zip(call.operands, call.results, strict=False)
                return [self._copy(call, value, result) for value, result in pairs]
            case Kind.GRAD:
                outputs, variables, is_partial, _ = call.detail
                arguments = {
                    "outputs": outputs,
                    "seeds": call.operands,
                    "variables": variables,
                    "partial": is_partial,
                    "of_function": all(_is_argument(maker) for maker, _ in variables),
                }
                return [self._record("autograd.grad", call, call.results, "fresh", **arguments)]
        return []

    def _copy(self, call: Call, value: int, result: int) -> Json:
        record = self._record("clone.default", call, [result], "fresh")
        return record | {"arguments": [("self", {"tensor": self._ids[value]})], "grad": False}

    def _custom(self, tape: "Tape", call: Call, calls: list[Json]) -> list[Json]:
        assert call.backward
        gradients, _, returned = call.backward
        outputs = list(zip(call.operands, call.results, call.detail.is_differentiable, strict=False))
        inputs = [
            slot
            for slot, node in zip(call.operands[len(outputs) :], tape.inputs_of(call), strict=True)
            if node
        ]
        values, results = ([output[at] for output in outputs if output[2]] for at in (0, 1))
        backward = {
            "parameters": [self._ids[slot] for slot in gradients],
            "calls": calls,
            "results": [None if slot is None else self._ids[slot] for slot in returned],
        }
        record = self._record(call.detail.name, call, results, "fresh", values=values, inputs=inputs)
        copies = [self._copy(call, value, result) for value, result, is_tracked in outputs if not is_tracked]
        return [record | {"backward": backward}, *copies]

    def _model(
        self,
        calls: list[Json],
        inputs: list[Json],
        weights: list[Json],
        results: list[Json],
        guards: list[Any],
    ) -> TorchModel:
        tape = {
            "tensors": self._tensors,
            "symbols": list(self._sizes.hints.items()) if self._sizes else [],
            "lengths": list(self._sizes.lengths.items()) if self._sizes else [],
            "guards": guards,
            "numbers": None if self._varying is None else len(self.taken),
            "inputs": inputs,
            "weights": weights,
            "constants": [at for at, _ in self._constants],
            "calls": calls,
            "results": results,
        }
        return TorchModel(json.dumps(tape), [data for _, data in self._constants])
