"""One recorded call, made again with no Python."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from anfora._native import Error, Guards
from anfora.torch._record.actions import Draw, Expectation, Flag, Key, Leaf, Listing, Step, draw_keys
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._run.program import Bindings
from anfora.torch._run.segment import Conflict, Run
from anfora.torch._skip.nested import Flattened, unflatten
from anfora.torch._skip.snapshot import Snapshot

_MAX_SHAPES = 4096
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


class Unskippable(Exception):
    """Says what the call does that needs its Python."""


class Mispredicted(Exception):
    """A value that Python has read is another this time. Nothing has changed."""


def _require(
    condition: Any, otherwise: str = "it keeps or changes tensors in a way that only Python can repeat"
) -> None:
    if not condition:
        raise Unskippable(otherwise)


def _guards_on(tensors: Sequence[Tensor]) -> Any:
    return TensorGuards(
        *tensors,
        dynamic_dims_sizes=[[*x.shape] for x in tensors],
        dynamic_dims_strides=[[*x.stride()] for x in tensors],
    )


class Shortcut:
    """Made when the call has been recorded whole, and before its flush.

    A run's tensors are numbered: the arguments, the ones that stay, the gradients that it reads, and its draws.
    """

    def __init__(
        self,
        recorder: Recorder,
        snapshot: Snapshot,
        arguments: list[Tensor],
        layouts: Any,
        result: Any,
        state: Any,
    ) -> None:
        pending, self._state, self._sizes = recorder.pending, state, recorder.sizes
        self._cache, self._actions = recorder.cache, recorder.actions
        _require(recorder.is_whole, "it needs a tensor's values, or PyTorch's help")
        _require(state.check(), "it changes one of PyTorch's settings")
        self._bindings: dict[Any, Bindings | None] = {} if self._sizes else {layouts: ()}
        self._guards = snapshot.guards()
        self._numbers = list(pending.run.numbers)
        returned = Flattened(result, opens=lambda value: not snapshot.knows(value))
        _require(
            all(map(snapshot.knows, returned.kept)), "its result holds an object that cannot be made again"
        )
        self._outline = returned.outline

        lasting = {id(x): x for x in [*snapshot.tensors, *self._guard_optimizers()]}
        read = [(x, gradient) for x, gradient in pending.read_grads.values() if gradient is not None]
        drawn = [action.tensor for action in self._actions if isinstance(action, Draw)]
        passing = [*arguments, *(gradient for _, gradient in read), *drawn]
        _require(
            len(set(map(id, passing))) == len(passing)
            and lasting.keys().isdisjoint(map(id, passing[len(arguments) :]))
        )
        # Which of its two ways the code took to such a tensor is not known.
        self._same = [(at, x) for at, x in enumerate(arguments) if id(x) in lasting]
        constants = {
            slot: x
            for slot, x in pending.borrowed.items()
            if id(x) not in lasting and not any(x is y for y in passing)
        }
        self._kept = [*lasting.values(), *constants.values()]
        self._tensor_guards = _guards_on(self._kept)
        everything = [*arguments, *self._kept, *passing[len(arguments) :]]
        self._places = {id(x): at for at, x in reversed(list(enumerate(everything)))}
        self._slots, self._sources = list(pending.borrowed), list(map(self._place, pending.borrowed.values()))

        def source(x: Any) -> tuple[bool, int]:
            """Whether it is in a slot, and which slot or tensor."""
            _require(isinstance(x, StandIn) or not any(x is y for y in constants.values()))
            return (True, x._slot) if isinstance(x, StandIn) else (False, self._place(x))

        self._results = list(map(source, returned.tensors))
        self._without_grad = [
            self._place(x) for x, gradient in pending.read_grads.values() if gradient is None
        ]
        self._with_grad, self._grad_guards = (
            [self._place(x) for x, _ in read],
            _guards_on([g for _, g in read]),
        )
        self._cleared = [
            self._place(x) for key, (x, _) in pending.grads.items() if key not in pending.read_grads
        ]
        self._grads = [
            (self._place(x), None if g is None else source(g))
            for key, (x, g) in pending.grads.items()
            if g is not None or key in pending.read_grads
        ]

        runner = pending.runner()
        wanted = {at for is_slot, at in [*self._results, *(s for _, s in self._grads if s)] if is_slot}
        _require(wanted.issuperset(runner.live) and all(len(vars(x)) == 2 for x in pending.live().values()))
        tape = runner.tape
        touched = {*tape.writes, *(tape.storages[slot] for slot in wanted)}
        _require(touched.isdisjoint(constants))
        # A symbolic tape takes its inputs contiguous, and can have no copy made of these.
        self._in_place = [
            at
            for slot, at in zip(self._slots, self._sources, strict=True)
            if slot in touched and at < len(arguments)
        ]
        plan = runner.plan(self._cache, pending.run)
        if plan is None or plan.attaches:
            raise Unskippable("a part of it is left to PyTorch")
        self._plan = plan
        self._sort_actions(len(arguments))
        self.uses = 0
        del self._places

    def _place(self, tensor: Tensor) -> int:
        _require(id(tensor) in self._places)
        return self._places[id(tensor)]

    def _guard_optimizers(self) -> list[Tensor]:
        """Gives their tensors."""
        guards, tensors = self._guards, list[Tensor]()
        for optimizer in {
            id(x.optimizer): x.optimizer for x in self._actions if isinstance(x, Listing)
        }.values():
            guards.entries(vars(optimizer), {"param_groups"})
            guards.items(optimizer.param_groups)
            for group in optimizer.param_groups:
                guards.entries(group, {"params"})
                guards.items(group["params"])
                tensors += group["params"]
        self._steps = [action for action in self._actions if isinstance(action, Step)]
        _require(len({id(step.update.optimizer) for step in self._steps}) == len(self._steps))
        return tensors + [
            x for step in self._steps for _, states in step.update.parts for state in states for x in state
        ]

    def _sort_actions(self, arguments: int) -> None:
        self._random: list[Draw | list[int]] = []
        for is_key, group in itertools.groupby(
            (x for x in self._actions if isinstance(x, Key | Draw)), lambda x: isinstance(x, Key)
        ):
            members: list[Any] = list(group)
            self._random += [[key.position for key in members]] if is_key else members
        self._flagged, self._unhooked, self._expects = list[int](), list[int](), False
        later = {call for segment in self._plan.segments[1:] for call in segment.tape.calls}
        for action in self._actions:
            match action:
                case Expectation(call, value):
                    on_cpu = all(x.tensor.is_cpu for x in self._random if isinstance(x, Draw))
                    _require(call not in later and self._cache.ranks is None and on_cpu)
                    self._numbers[call.first_number], self._expects = float(value), True
                case Flag(tensor, requires_grad):
                    _require(requires_grad and self._place(tensor) < arguments)
                    self._flagged.append(self._place(tensor))
                case Leaf(tensor) if self._place(tensor) < arguments:
                    _require(not any(getattr(tensor, name) for name in _HOOKS))
                    self._unhooked.append(self._place(tensor))
                case Leaf(tensor):
                    _guard_hooks(self._guards, tensor)
        self._actions = []

    def bind(self, layouts: Any) -> Bindings | None:
        """The values of the symbols, if it serves arguments of these shapes and strides."""
        if layouts not in self._bindings and self._sizes:
            if len(self._bindings) == _MAX_SHAPES:
                self._bindings.clear()
            can_copy = all(layouts[at][1] is None for at in self._in_place)
            self._bindings[layouts] = self._sizes.bind([shape for shape, _ in layouts]) if can_copy else None
        return self._bindings.get(layouts)

    def tensors_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """None if the guards do not hold."""
        if not (self._guards.hold() and self._state.check() and self._tensor_guards.check(*self._kept)):
            return None
        tensors = arguments + self._kept
        for step in self._steps:
            if not step.update.holds():
                return None
        for at in self._without_grad:
            if tensors[at].grad is not None:
                return None
        if self._same and any(arguments[at] is not x for at, x in self._same):
            return None
        if self._unhooked and any(getattr(arguments[at], name) for at in self._unhooked for name in _HOOKS):
            return None
        if self._with_grad:
            gradients: list[Any] = [tensors[at].grad for at in self._with_grad]
            if not self._grad_guards.check(*gradients):
                return None
            tensors += gradients
        return tensors if self._plan.has_same_settings() else None

    def run(self, tensors: list[Tensor], count: int, bindings: Bindings) -> Any:
        run = Run(self._numbers.copy(), self._sizes, bindings, ranks=self._cache.ranks)
        for at in self._flagged:
            tensors[at].requires_grad_()
        given = [*(x.contiguous() for x in tensors[:count]), *tensors[count:]] if self._sizes else tensors
        generator = torch.get_rng_state() if self._random else None
        for draw in self._random:
            if isinstance(draw, Draw):
                given.append(draw.again(run.size))
            else:
                for position, key in zip(draw, draw_keys(len(draw), self._cache), strict=True):
                    run.numbers[position] = key
        for update, positions in self._steps:
            for position, numbers in zip(positions, update.numbers(), strict=True):
                run.numbers[position : position + len(numbers)] = numbers
        values = dict(zip(self._slots, map(given.__getitem__, self._sources), strict=True))
        for at in self._cleared:
            tensors[at].grad = None
        for update, _ in self._steps:
            update.advance()
        try:
            self._plan.run(values, run)
        except BaseException as why:
            for update, _ in self._steps:
                update.advance(-1)
            if not (isinstance(why, Conflict) or (isinstance(why, Error) and self._expects)):
                raise
            if generator is not None:
                torch.set_rng_state(generator)
            raise Mispredicted from None
        for at, source in self._grads:
            tensors[at].grad = source and (values if source[0] else tensors)[source[1]]
        return unflatten(
            self._outline, iter([(values if is_slot else tensors)[at] for is_slot, at in self._results])
        )


def _guard_hooks(guards: Guards, leaf: Tensor) -> None:
    for name in _HOOKS:
        guards.attribute(leaf, name)
    # Whoever keeps hooks on the node that accumulates its gradient holds the tensor too.
    guards.result(leaf._use_count)
