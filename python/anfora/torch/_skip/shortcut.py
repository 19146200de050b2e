"""One recorded call, made again with no Python."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from anfora._native import Error
from anfora.torch._record.actions import Draw, Expectation, Flag, Key, Leaf, Listing, Step, draw_keys
from anfora.torch._record.leap import guards_on
from anfora.torch._record.pending import Pending
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._run.program import Bindings
from anfora.torch._run.segment import Conflict, Run
from anfora.torch._skip.invocation import Invocation
from anfora.torch._skip.nested import Flattened, unflatten

MISSED: Any = object()
_MAX_SHAPES = 4096
# What `length` in `crates/ir` calls a count that is past its bound.
_OUT_OF_ROOM = "the run-time size"
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"

# Whether a tensor is in a slot, and that slot or else its place among a run's tensors.
Source = tuple[bool, int]


class Unskippable(Exception):
    """Says what the call does that needs its Python."""


class Mispredicted(Exception):
    """A value that Python has read is another this time, or a size that comes from data is unusual.

    Nothing has changed. `is_lasting` tells whether the next call is likely to fare no better.
    """

    def __init__(self, is_lasting: bool) -> None:
        self.is_lasting = is_lasting


def require(condition: Any, otherwise: str = "only Python can repeat what it does with its tensors") -> None:
    if not condition:
        raise Unskippable(otherwise)


def require_strides(tensors: Sequence[Tensor]) -> None:
    is_strided = all(x.layout == torch.strided and not x.is_nested and not is_lazy(x) for x in tensors)
    require(is_strided, "it can reach a tensor that has no strides")


class Shortcut:
    """Made when a call has been observed and recorded whole, and before its flush.

    A run's tensors are, in order: the arguments, those that last, the gradients that it reads, its draws.
    """

    def __init__(self, recorder: Recorder, call: Invocation, result: Any, state: Any) -> None:
        require(recorder.is_whole, "it needs a tensor's values, or PyTorch's help")
        require(state.check(), "it changes one of PyTorch's settings")
        pending, snapshot = recorder.pending, recorder.observer.snapshot
        self._cache, self._sizes, self.state = recorder.cache, recorder.sizes, state
        self._bindings: dict[Any, Bindings | None] = {} if self._sizes else {call.layouts: ()}
        self.guards, self.numbers = snapshot.guards(), list(pending.run.numbers)
        self._arguments, self.uses, self._failures = len(call.tensors), 0, 0
        self._has_lengths = bool(self._sizes and self._sizes.lengths)

        lasting = {id(x): x for x in [*snapshot.tensors, *self._guard_optimizers(recorder.actions)]}
        constants = {slot: x for slot, x in pending.borrowed.items() if id(x) in recorder.constants}
        read = [gradient for _, gradient in pending.read_grads.values() if gradient is not None]
        drawn = [action.tensor for action in recorder.actions if isinstance(action, Draw)]
        self.kept = [*lasting.values(), *constants.values()]
        require_strides([*self.kept, *read])
        self._tensor_guards, self._grad_guards = guards_on(self.kept), guards_on(read)
        tensors = [*call.tensors, *self.kept, *read, *drawn]
        self._by_id: dict[int, int] = {id(x): at for at, x in reversed(list(enumerate(tensors)))}
        # Which of its two ways the code took to such a tensor is not known.
        self._same = [(at, x) for at, x in enumerate(call.tensors) if id(x) in lasting]
        self.lasting_ids = frozenset(lasting)
        require(len(self._by_id) + len(self._same) == len(tensors))
        self.places = places = {slot: self._place(x) for slot, x in pending.borrowed.items()}
        kept = range(self._arguments, self._arguments + len(self.kept))
        self._values = {slot: tensors[at] for slot, at in places.items() if at in kept}
        self._passing = [(slot, at) for slot, at in places.items() if at not in kept]

        returned = Flattened(result, opens=lambda value: not snapshot.knows(value))
        require(all(map(snapshot.knows, returned.kept)), "its result cannot be made again")
        require(recorder.constants.keys().isdisjoint(map(id, returned.tensors)))
        self.outline, self.results = returned.outline, list(map(self._source, returned.tensors))
        self._note_gradients(pending)

        runner, sources = pending.runner(), [*self.results, *(source for _, source in self._grads if source)]
        wanted = {slot for is_slot, slot in sources if is_slot}
        require(wanted.issuperset(runner.live) and all(len(vars(x)) == 2 for x in pending.live().values()))
        touched = {*runner.tape.writes, *(runner.tape.storages[slot] for slot in wanted)}
        require(touched.isdisjoint(constants))
        # A symbolic tape takes its arguments contiguous, and a copy would not do for these.
        self._in_place = [at for slot, at in self._passing if slot in touched and at < self._arguments]
        plan = runner.plan(self._cache, pending.run)
        if plan is None or plan.attaches:
            raise Unskippable("a part of it is left to PyTorch")
        self.plan = plan
        if self._has_lengths:
            # Nothing outside the program knows them.
            (segment, *others), views = plan.segments, wanted - set(pending.borrowed)
            require(
                not (others or segment.module) and views <= set(segment.outputs) and self._cache.ranks is None
            )
        self._note_actions(recorder.actions)
        del self._by_id

    @functools.cached_property
    def _reads_counts(self) -> bool:
        """If not, a step's counts advance after the program has been launched, while a GPU is busy."""
        counters = {id(counter) for step in self.steps for counter in step.update.counters}
        return any(id(x) in counters for x in self._values.values())

    @property
    def is_plain(self) -> bool:
        """Whether it is one program, with nothing to do around it but for its numbers."""
        of_gradients = self._with_grad, self._without_grad, self._grads, self._flagged, self._unhooked
        has_draws = any(isinstance(draw, Draw) for draw in self.random)
        return self.plan.is_plain and not any(
            [*of_gradients, has_draws, self._reads_counts, self._same, self._expects]
        )

    def _place(self, tensor: Tensor) -> int:
        require(id(tensor) in self._by_id)
        return self._by_id[id(tensor)]

    def _source(self, tensor: Tensor | int) -> Source:
        if isinstance(tensor, int):
            return True, tensor
        return (True, tensor._slot) if isinstance(tensor, StandIn) else (False, self._place(tensor))

    def _guard_optimizers(self, actions: list[Any]) -> list[Tensor]:
        """Gives their tensors."""
        guards, tensors = self.guards, list[Tensor]()
        listed = {id(action.optimizer): action.optimizer for action in actions if isinstance(action, Listing)}
        for optimizer in listed.values():
            guards.entries(vars(optimizer), {"param_groups"})
            guards.items(optimizer.param_groups)
            for group in optimizer.param_groups:
                guards.entries(group, {"params"})
                guards.items(group["params"])
                tensors += group["params"]
        self.steps = [action for action in actions if isinstance(action, Step)]
        require(len({id(step.update.optimizer) for step in self.steps}) == len(self.steps))
        for update, positions in self.steps:
            # A setting may have been changed for the step alone.
            for position, numbers in zip(positions, update.numbers(earlier=1), strict=True):
                require(self.numbers[position : position + len(numbers)] == numbers)
            tensors += update.tensors
        return tensors

    def _note_gradients(self, pending: Pending) -> None:
        read, written = pending.read_grads, pending.grads
        self._without_grad = [self._place(x) for x, gradient in read.values() if gradient is None]
        self._with_grad = [self._place(x) for x, gradient in read.values() if gradient is not None]
        self.cleared = [self._place(x) for key, (x, _) in written.items() if key not in read]
        self._grads = [
            (self._place(x), None if gradient is None else self._source(gradient))
            for key, (x, gradient) in written.items()
            if gradient is not None or key in read
        ]

    def _note_actions(self, actions: list[Any]) -> None:
        # Each is a draw, or the positions of keys that are drawn at once.
        self.random: list[Any] = []
        self._flagged, self._unhooked, self._expects = list[int](), list[int](), self._has_lengths
        later = {call for segment in self.plan.segments[1:] for call in segment.tape.calls}
        can_redraw = all(action.tensor.is_cpu for action in actions if isinstance(action, Draw))
        require(can_redraw or not self._has_lengths)
        for action in actions:
            match action:
                case Key(position) if self.random and isinstance(keys := self.random[-1], list):
                    keys.append(position)
                case Key(position):
                    self.random.append([position])
                case Draw():
                    self.random.append(action)
                case Expectation(call, value, _):
                    require(call not in later and self._cache.ranks is None and can_redraw)
                    self.numbers[call.first_number], self._expects = float(value), True
                case Flag(tensor, requires_grad):
                    require(requires_grad and self._place(tensor) < self._arguments)
                    self._flagged.append(self._place(tensor))
                case Leaf(tensor) if self._place(tensor) < self._arguments:
                    require(not any(getattr(tensor, name) for name in _HOOKS))
                    self._unhooked.append(self._place(tensor))
                case Leaf(tensor):
                    for name in _HOOKS:
                        self.guards.attribute(tensor, name)
                    # Whoever keeps hooks on the node that accumulates its gradient holds the tensor too.
                    self.guards.result(tensor._use_count)

    def bind(self, layouts: Any) -> Bindings | None:
        """The values of the symbols, if it serves arguments of these shapes and strides."""
        if self._sizes and layouts not in self._bindings:
            if len(self._bindings) == _MAX_SHAPES:
                self._bindings.clear()
            can_copy = all(layouts[at][1] is None for at in self._in_place)
            self._bindings[layouts] = self._sizes.bind([shape for shape, _ in layouts]) if can_copy else None
        return self._bindings.get(layouts)

    def tensors_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """None if the guards do not hold."""
        if not (self.guards.hold() and self.state.check() and self._tensor_guards.check(*self.kept)):
            return None
        tensors = arguments + self.kept
        for step in self.steps:
            if not step.update.holds():
                return None
        for at in self._without_grad:
            if tensors[at].grad is not None:
                return None
        if self._same and any(arguments[at] is not x for at, x in self._same):
            return None
        # The code may test an argument's identity, as a dictionary's key.
        if len(self.lasting_ids.intersection(map(id, arguments))) > len(self._same):
            return None
        if self._unhooked and any(getattr(arguments[at], name) for at in self._unhooked for name in _HOOKS):
            return None
        if self._with_grad:
            gradients: list[Any] = [tensors[at].grad for at in self._with_grad]
            if any(x is None or x.layout != torch.strided for x in gradients):
                return None
            if not self._grad_guards.check(*gradients):
                return None
            tensors += gradients
        return tensors if self.plan.has_same_settings() else None

    def run(self, tensors: list[Tensor], bindings: Bindings) -> Any:
        run, given = Run(self.numbers.copy(), self._sizes, bindings, ranks=self._cache.ranks), tensors
        for at in self._flagged:
            tensors[at].requires_grad_()
        if self._sizes:
            given = [*(x.contiguous() for x in tensors[: self._arguments]), *tensors[self._arguments :]]
        generator = torch.get_rng_state() if self.random else None
        for draw in self.random:
            if isinstance(draw, Draw):
                given.append(draw.again(run.size))
            else:
                for position, key in zip(draw, draw_keys(len(draw), self._cache), strict=True):
                    run.numbers[position] = key
        for update, positions in self.steps:
            update.put_numbers(run.numbers, positions)
        values = self._values.copy()
        for slot, at in self._passing:
            values[slot] = given[at]
        for at in self.cleared:
            tensors[at].grad = None
        early, late = (self.steps, ()) if self._reads_counts else ((), self.steps)
        for update, _ in early:
            update.advance()
        try:
            self.plan.run(values, run)
        except BaseException as why:
            for update, _ in early:
                update.advance(-1)
            if not (isinstance(why, Conflict) or (isinstance(why, Error) and self._expects)):
                raise
            if generator is not None:
                torch.set_rng_state(generator)
            self._failures += 1
            is_rare = (
                self._has_lengths and _OUT_OF_ROOM not in str(why) and self._failures <= 2 + self.uses // 2
            )
            raise Mispredicted(is_lasting=not is_rare) from None
        for update, _ in late:
            update.advance()
        for at, source in self._grads:
            tensors[at].grad = source and (values if source[0] else tensors)[source[1]]
        return unflatten(self.outline, ((values if is_slot else tensors)[at] for is_slot, at in self.results))
