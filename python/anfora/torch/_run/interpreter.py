"""Runs a tape in PyTorch, one call at a time, with PyTorch's own autograd.

It serves the tapes that cannot be compiled, and those that are not worth it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anfora.torch._run.cache import Cache
from anfora.torch._run.differentiable import as_spent
from anfora.torch._run.plan import Plan, attach, run_eagerly
from anfora.torch._run.segment import Run, Values
from anfora.torch._tape.call import Call, Kind, Name, borrow_call
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.rules import Made
from anfora.torch._tape.tape import Tape

_MAX_SINGLES = 1024


class Interpreter:
    """After a pure run, the borrowed tensors are as they were."""

    def __init__(self, cache: Cache, tape: Tape, run: Run, is_pure: bool = False) -> None:
        self._cache, self._tape, self._run, self._is_pure = cache, tape, run, is_pure
        # Where gradients enter PyTorch's graph, for the nodes that some backward pass names.
        self.edges: dict[Name, GradientEdge] = {}

    def run(self, values: Values, live: Collection[int], named: Collection[Name] = ()) -> None:
        tape = self._tape
        watched: dict[Call, list[int]] = defaultdict(list)
        for call, slot in {
            *named,
            *(name for grad in tape.covered for names in grad.detail[:2] for name in names),
        }:
            watched[call].append(slot)
        last_uses = {
            slot: call for call in tape.calls for slot in [*call.results, *call.operands, *watched[call]]
        }
        for slot in tape.borrowed if self._is_pure else ():
            if slot in tape.writes:
                x = values[slot]
                with torch.enable_grad():
                    values[slot] = (
                        _laid_out(x.detach(), tape.metas[slot]).requires_grad_(x.requires_grad)
                        if x.is_leaf
                        else x.clone()
                    )
        for call in tape.calls:
            self._call(call, values)
            for slot in watched[call]:
                # A gradient that depends on no variable has no history here.
                if values[slot].requires_grad:
                    self.edges[call, slot] = get_gradient_edge(values[slot])
            for slot in [*call.results, *call.operands]:
                if last_uses[slot] is call and slot not in live and tape.makers[slot].kind is not Kind.BORROW:
                    values[slot] = None
        used_up = tape.spent(node for slot in live if (node := tape.node(slot)))
        if spent := [slot for slot in live if tape.node(slot) in used_up and not named]:
            for slot, tensor in zip(spent, as_spent([values[slot].detach() for slot in spent]), strict=True):
                values[slot] = tensor

    def _call(self, call: Call, values: Values) -> None:
        match call.kind:
            case Kind.BORROW | Kind.CHECKPOINT:
                return
            case Kind.CUSTOM if call in self._run.customs and not self._is_pure:
                return attach(call, values, self._run)
            case Kind.CUSTOM:
                outputs = zip(call.operands, call.detail.is_differentiable, strict=False)
                results = [
                    _with_history(values[slot], self._tape.metas[slot].densely(), tracked)
                    for slot, tracked in outputs
                ]
            case Kind.GRAD:
                results = self._differentiate(call, values)
            case Kind.OPERATOR if call.rule.is_keyed or call.rule.operator.overload is None:
                results = self._compiled(call, values)
            case _:
                results = run_eagerly(call, values, self._run)
        operands = [values[slot] for slot in call.operands]
        for at, (slot, result) in enumerate(zip(call.results, results, strict=False)):
            meta, made = call.rule.outputs[at][:2] if call.kind is Kind.OPERATOR else (None, None)
            is_operand = any(result is x for x in operands)
            with torch.set_grad_enabled(call.grad):
                # Later calls were recorded for this layout.
                if meta and made is Made.FRESH and (is_operand or not _lies_as(result, meta)):
                    result = _laid_out(result, meta)
                if made is not Made.SAME:
                    values[slot] = result.view_as(result) if is_operand and made is Made.VIEW else result

    def _compiled(self, call: Call, values: Values) -> list[Tensor]:
        """PyTorch would draw other masks, and has no intrinsics."""
        operands = [values[slot] for slot in call.operands]
        kinds = tuple((Meta.of(x), x.requires_grad and call.grad) for x in operands)
        numbers = self._run.numbers[call.first_number :][: len(call.numbers) + call.rule.is_keyed]
        run, singles = Run(numbers, ranks=self._run.ranks), self._cache.singles
        if len(singles) > _MAX_SINGLES:
            singles.clear()
        single, plans = singles.get((call.rule, kinds)) or singles.setdefault(
            (call.rule, kinds), (_alone(call), [])
        )
        if not (plan := next((plan for plan in plans if plan.fits(numbers)), None)):
            tape = Tape([*(borrow_call(slot, *kind) for slot, kind in enumerate(kinds)), single])
            live = [slot for slot in single.results if slot >= len(operands)]
            plan = Plan(self._cache, tape, live, run, range(len(numbers)))
            plans[:] = [plan, *plans[:3]]
        own = dict(enumerate(operands))
        plan.run(own, run)
        return [own[slot] for slot in single.results]

    def _differentiate(self, call: Call, values: Values) -> list[Tensor]:
        outputs, variables, is_partial, _ = call.detail
        seeded = [
            (self.edges[name], values[seed])
            for name, seed in zip(outputs, call.operands, strict=True)
            if name in self.edges
        ]
        known = [name for name in variables if name in self.edges]
        found: dict[Name, Tensor | None] = {}
        if seeded and known:
            edges = [self.edges[name] for name in known]
            leaves = [values[slot] for maker, slot in known if maker.kind is Kind.BORROW]
            with _without_hooks(leaves), _stopping_at(edges if is_partial else ()):
                roots, seeds = map(list, zip(*seeded, strict=True))
                gradients = torch.autograd.grad(roots, edges, seeds, True, call.grad, allow_unused=True)
            found = dict(zip(known, gradients, strict=True))
        with torch.set_grad_enabled(call.grad):
            metas = (self._tape.metas[slot] for slot in call.results)
            pairs = zip(map(found.get, variables), metas, strict=True)
            return [meta.empty().zero_() if dx is None else _laid_out(dx, meta) for dx, meta in pairs]


def _alone(call: Call) -> Call:
    """The same call, on the first slots and numbers."""
    single = Call(Call(), Kind.OPERATOR)
    single.rule, single.grad, single.origin, single.numbers = call.rule, call.grad, call.origin, call.numbers
    single.operands, single.slots = tuple(range(len(call.operands))), len(call.operands)
    single.results = tuple(
        at if made is Made.SAME else single.new_slot() for _, made, at in call.rule.outputs
    )
    return single


def _lies_as(tensor: Tensor, meta: Meta) -> bool:
    steps = zip(meta.shape, meta.strides, tensor.stride(), strict=True)
    return not tensor.is_conj() and not tensor._is_view() and all(size < 2 or a == b for size, a, b in steps)


def _laid_out(tensor: Tensor, meta: Meta) -> Tensor:
    return meta.empty().copy_(tensor)


def _with_history(value: Tensor, meta: Meta, is_tracked: bool) -> Tensor:
    with torch.enable_grad():
        return _laid_out(value.detach().requires_grad_(is_tracked), meta)


@contextlib.contextmanager
def _without_hooks(leaves: Sequence[Tensor]) -> Iterator[None]:
    """The recording has called them already."""
    held = [(hooks, dict(hooks)) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in held:
            hooks.update(entries)


@contextlib.contextmanager
def _stopping_at(edges: Sequence[GradientEdge]) -> Iterator[None]:
    def stop(position: int) -> Any:
        return lambda gradients: tuple(None if at == position else dx for at, dx in enumerate(gradients))

    with contextlib.ExitStack() as hooks:
        for edge in edges:
            hooks.callback(edge.node.register_prehook(stop(edge.output_nr)).remove)
        yield
