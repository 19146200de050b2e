"""Divides a tape into programs, and makes real the tensors that Python still holds.

It is one program, unless PyTorch's autograd must go on from its results. A tensor that Python holds is
then a node of that graph, so the tape is cut where a later result is computed from one.
"""

import bisect
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch

from anfora.torch._run import cuts
from anfora.torch._run.ahead import Ahead
from anfora.torch._run.cache import Cache, setting_for
from anfora.torch._run.differentiable import as_spent
from anfora.torch._run.segment import Overlaps, Run, Segment, Values
from anfora.torch._run.tied import Step, with_tied_weights
from anfora.torch._tape.call import Call, Kind, borrow_call, tensors_in
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.tape import Node, Tape, history


class Unplannable(Exception):
    """Only PyTorch can run the tape. The arguments are a place and what happens there."""


def run_eagerly(call: Call, values: Values, run: Run) -> list[torch.Tensor]:
    """One operator, in PyTorch."""
    operands = [values[slot] for slot in call.operands]
    if call.kind is Kind.WATCH:
        return [operands[0].detach().requires_grad_()]
    if call.rule.operator.has_own_version:
        return [operands[0].data]
    args, kwargs = call.rule.filled(operands, run.numbers[call.first_number :][: len(call.numbers)], run.size)
    with torch.set_grad_enabled(call.grad):
        return tensors_in(call.rule.operator.overload(*args, **kwargs))


def _make_views(calls: list[Call], values: Values, run: Run) -> None:
    for call in calls:
        for slot, view in zip(call.results, run_eagerly(call, values, run), strict=True):
            values[slot] = view.view_as(view) if view is values[call.operands[0]] else view


def _spend(slots: list[int], values: Values, _: Run) -> None:
    for slot, tensor in zip(slots, as_spent([values[slot] for slot in slots]), strict=True):
        values[slot] = tensor


def attach(call: Call, values: Values, run: Run) -> None:
    operands = [values[slot] for slot in call.operands]
    results = run.customs[call].attach(operands[: len(call.results)], operands[len(call.results) :])
    for slot, result in zip(call.results, results, strict=True):
        values[slot] = result


class Plan:
    """`live` are the slots to fill. A pure plan changes nothing else, and its results have no history."""

    def __init__(
        self,
        cache: Cache,
        tape: Tape,
        live: Sequence[int],
        run: Run,
        varying: Collection[int],
        is_pure: bool = False,
    ) -> None:
        if tape.fault:
            raise Unplannable(*tape.fault)
        self._steps: list[Step]
        self._tape, self._is_pure, self._checkpoints = tape, is_pure, cuts.checkpoints(tape)
        held = [] if is_pure else [node for slot in [*live, *tape.borrowed] if (node := tape.node(slot))]
        self._spent = tape.spent(held)
        self._wanted = set(history(node for node in held if node not in self._spent))
        if write := tape.spoilt(self._wanted):
            raise Unplannable(write.origin, "this write through `data`, which a backward pass sees,")
        self._wanted_calls = {node.call for node in self._wanted}
        self._visible = {node for node in held if node.slot in live}
        make_segment = partial(Segment, cache, run=run, varying=varying, is_pure=is_pure)
        loss = self._loss() if cache.looks_ahead else None
        head = None if loss is None else cuts.before_head(tape, self._visible)
        pieces = self._pieces(cache)
        try:
            self._divide(live, [*pieces, *filter(None, [head])], make_segment)
        except Unplannable:
            pieces, head = [], None
            self._divide(live, [], make_segment)
        self._overlaps = Overlaps(tape, tape.borrowed) if len(self.segments) > 1 else None
        fixed = {position for segment in self.segments for position in segment.fixed}
        self._variables: dict[Step, list[int]] = {segment.run: segment.variables for segment in self.segments}
        if loss is not None:
            self._look_ahead(cache, loss, head, max([*pieces, head or 0]), make_segment)
        self._steps = with_tied_weights(tape, self._steps, [self._variables.get(x, []) for x in self._steps])
        for program in (program for segment in self.segments for program in segment.programs):
            program.plan(run.bindings)
        self._fixed = sorted(fixed.union(*(segment.fixed for segment in self.segments)))
        self._fixed_values = self._fixed_of(run.numbers)
        self._settings = {segment.device: setting_for(segment.device) for segment in self.segments}

    def _pieces(self, cache: Cache) -> list[int]:
        """The cuts that save memory, or let gradients travel early. The planner sees to a whole step."""
        tape = self._tape
        if tape.covered or not self._wanted:
            return []
        ends = [end for span in self._checkpoints for end in (span.start, span.stop)]
        return ends or (cuts.between_buckets(tape, cache.bucket_bytes) if cache.bucket_bytes else [])

    def _loss(self) -> int | None:
        """The slot of the one result that `backward` is likely to start from."""
        metas = self._tape.metas
        scalars = [node.slot for node in self._visible & self._wanted if not metas[node.slot].shape]
        # A scaled loss keeps `f16` gradients from underflowing, so its scale cannot be applied afterwards.
        is_fit = all(meta.dtype is not torch.float16 for meta in metas.values())
        is_one = len(scalars) == 1 and metas[scalars[0]].dtype.is_floating_point
        return scalars[0] if is_one and is_fit and not self._tape.covered else None

    def _look_ahead(
        self, cache: Cache, loss: int, head: int | None, start: int, make_segment: Callable[..., Segment]
    ) -> None:
        """Joins the last two segments from `start` on, or the last, if they only lead up to the loss."""
        tail: list[Segment] = []
        for segment, step in zip(self.segments[:-3:-1], self._steps[::-1], strict=False):
            is_pure = segment.tape.writes.keys().isdisjoint(segment.tape.borrowed)
            leads_on = not set(segment.tracked).isdisjoint(tail[0].reached_from(loss) if tail else [loss])
            if not (step == segment.run and is_pure and leads_on and self._calls[segment][0].depth >= start):
                break
            tail.insert(0, segment)
        if tail:
            calls = [call for segment in tail for call in self._calls[segment]]
            make_segment = partial(make_segment, tracked=(), is_checkpointed=False)
            ahead = Ahead(cache, self._part(calls), tail, loss, calls[0].depth == head, make_segment)
            self.segments[-len(tail) :], self._steps[-len(tail) :] = [ahead.segment], [ahead.run]
            self._variables[ahead.run] = list({slot for segment in tail for slot in segment.variables})

    def _divide(self, live: Sequence[int], given: list[int], make_segment: Callable[..., Segment]) -> None:
        self.segments: list[Segment] = []
        # Whether it puts custom functions in PyTorch's graph.
        self.attaches = False
        self._steps = []
        self._calls: dict[Segment, list[Call]] = {}
        # The layouts of the tensors that have been made, where they are not as recorded.
        self._layouts: dict[int, Meta] = {}
        tape, stretches = self._tape, self._stretches(given)
        needed, later = set(live), list[set[int]]()
        for calls in reversed(stretches):
            later.insert(0, set(needed))
            needed.update(slot for call in calls for slot in tape.slots_read_by(call))
        for calls, slots in zip(stretches, later, strict=True):
            if calls[0].kind is Kind.CUSTOM and calls[0] in self._wanted_calls:
                self._steps.append(partial(attach, calls[0]))
                self.attaches = True
            else:
                self._add(calls, slots, make_segment)

    @property
    def is_plain(self) -> bool:
        return len(self.segments) == 1 and self._steps == [self.segments[0].run] and self.segments[0].is_plain

    def _fixed_of(self, numbers: Sequence[float]) -> bytes:
        return array("d", [numbers[position] for position in self._fixed]).tobytes()

    def fits(self, numbers: Sequence[float]) -> bool:
        return self._fixed_of(numbers) == self._fixed_values and self.has_same_settings()

    def has_same_settings(self) -> bool:
        for device, setting in self._settings.items():  # noqa: SIM110
            if setting_for(device) != setting:
                return False
        return True

    def run(self, values: Values, run: Run) -> None:
        if self._overlaps:
            self._overlaps.check_values(values, run.bindings)
        for step in self._steps:
            step(values, run)

    def _stretches(self, given: list[int]) -> list[list[Call]]:
        tape, starts, visible = self._tape, sorted([0, *given]), set(self._visible)
        for node in sorted(self._wanted, key=lambda node: node.order):
            depth = node.call.depth
            start = starts[bisect.bisect(starts, depth) - 1]
            # A view that nobody holds is better made by the program that uses it.
            if node.is_view and (node in visible or node.call is not tape.makers[node.slot]):
                visible.update([node] if node.sources[0] in visible else [])
            elif node.call.kind is Kind.CUSTOM:
                starts = sorted([*starts, depth, depth + 1])
            elif any(
                x in visible and x.call.kind is not Kind.BORROW and x.call.depth >= start
                for x in node.sources
            ):
                bisect.insort(starts, depth)
        for grad, nodes in tape.covered.items():
            ends = [tape.named[name] for name in grad.detail.variables if name[0].kind is not Kind.BORROW]
            first = min((node.call.depth for node in nodes + ends), default=grad.depth)
            if any(first < cut <= grad.depth for cut in starts):
                raise Unplannable(grad.origin, "this gradient, whose graph is in use when a value is needed,")
        stretches, is_due = list[list[Call]](), True
        for call in tape.calls:
            is_due = is_due or call.depth in starts
            if call.kind not in (Kind.BORROW, Kind.CHECKPOINT):
                stretches += [[]] * is_due
                stretches[-1].append(call)
                is_due = False
        return stretches

    def _part(self, calls: list[Call]) -> Tape:
        """These calls as a tape of their own."""
        tape, own = self._tape, set(calls)
        tracked = {slot for call in calls for slot, node in tape.operand_nodes(call) if node in self._wanted}
        borrows: dict[int, Call] = {}
        for slot in itertools.chain.from_iterable(map(tape.slots_read_by, calls)):
            if slot not in borrows and (maker := tape.makers[slot]) not in own:
                is_as_borrowed = maker.kind is Kind.BORROW and (
                    maker.detail.requires_grad or slot not in tracked
                )
                meta = self._layouts.get(slot, tape.metas[slot])
                borrows[slot] = maker if is_as_borrowed else borrow_call(slot, meta, slot in tracked)
        part = Tape([*(borrows[slot] for slot in sorted(borrows)), *calls])
        written = {tape.storages[slot]: call for slot, call in part.writes.items() if slot in borrows}
        sharing = [tape.storages[slot] for slot in borrows]
        for storage, call in written.items():
            if sharing.count(storage) > 1:
                raise Unplannable(call.origin, "this write to a tensor that another one views")
        return part

    def _add(self, calls: list[Call], needed: set[int], make_segment: Callable[..., Segment]) -> None:
        part = self._part(calls)

        def is_wanted(slot: int) -> bool:
            node = part.node(slot)
            return bool(node and node.call.kind is not Kind.BORROW and node.call in self._wanted_calls)

        members: dict[int, list[int]] = defaultdict(list)
        for slot in sorted(needed.intersection(part.makers).difference(part.borrowed)):
            members[part.storages[slot]].append(slot)
        outputs, views = [], set[Call]()
        for storage, slots in members.items():
            chains = [list(self._views_to(part, slot)) for slot in slots]
            is_made = storage not in part.borrowed
            is_alone = len(slots) == 1 and not part.metas[slots[0]].overlaps
            if is_made and is_alone and all(call.kind is Kind.OPERATOR for call in chains[0]):
                outputs.append(slots[0])
                continue
            outputs += [storage] * is_made
            views.update(*chains)
            for root in (part.roots[slot] for slot in slots):
                if (
                    root != storage
                    and is_wanted(root)
                    and not (node := part.node(root) or Node(Call(), 0)).is_leaf
                ):
                    raise Unplannable(node.call.origin, "this write to a detached view")
        self._layouts |= {slot: part.metas[slot].densely() for slot in outputs}
        tracked = {slot for slot in outputs + part.borrowed if is_wanted(slot)}
        checks = any(call.kind is Kind.OPERATOR and call.rule.result is None for call in calls)
        if outputs or checks or not part.writes.keys().isdisjoint(part.borrowed):
            segment = make_segment(
                part, outputs, tracked, is_checkpointed=cuts.is_within(calls, self._checkpoints)
            )
            self.segments.append(segment)
            self._steps.append(segment.run)
            self._calls[segment] = calls
        if spent := [
            slot for slot in outputs if slot not in tracked and self._tape.node(slot) in self._spent
        ]:
            self._steps.append(partial(_spend, spent))
        if views:
            self._steps.append(partial(_make_views, sorted(views, key=lambda call: call.depth)))

    @staticmethod
    def _views_to(tape: Tape, slot: int) -> list[Call]:
        calls = []
        while slot in tape.bases:
            calls.append(tape.makers[slot])
            slot = tape.bases[slot]
        return calls
