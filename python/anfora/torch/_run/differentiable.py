"""A compiled module as a node of PyTorch's autograd graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from anfora._native import TorchDevice, TorchModel
from anfora.torch import _private
from anfora.torch._run.cache import Cache
from anfora.torch._run.checksums import checksum, checksums
from anfora.torch._run.memory import Fitted, Room
from anfora.torch._run.program import Bindings, Program, address_of, crosses_as_it_is
from anfora.torch._tape.meta import Meta, as_stored

# The numbers and the sizes come before a module's tensors.
_FIRST = 2
# It makes a result require a gradient even if no input does.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)

_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
SECOND_TIME = (
    "Trying to backward through the graph a second time: a compiled call has already freed its saved values. "
    "Specify retain_graph=True if you need to backward through the graph a second time."
)


def as_spent(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Tensors whose history a backward pass has used up. As in PyTorch, they still require a gradient."""
    has_grad = torch.is_grad_enabled()
    _private.set_grad_enabled(True)
    try:
        return [_private.DelayedError(SECOND_TIME, 1)(x.detach().requires_grad_()) for x in tensors]
    finally:
        _private.set_grad_enabled(has_grad)


class Known(Protocol):
    """What another program has worked out for a node."""

    outputs: Sequence[Tensor]
    # The inputs that PyTorch's own backward pass might read.
    watched: list[int]

    def gradients(self, seeds: dict[int, Tensor], inputs: Sequence[Tensor]) -> list[Tensor] | None: ...


@dataclass
class _Split:
    forward: Program
    backward: Program
    reads: list[bool]


class Differentiable:
    """`reach` has, for each output that requires a gradient, the inputs that the gradient reaches.

    The forward pass saves what is needed for the outputs that got gradients last time. Gradients of
    others, or ones that are to be differentiated in turn, are another module, which starts from the inputs.
    """

    def __init__(
        self, model: TorchModel, cache: Cache, device: torch.device, inputs: Sequence[Meta],
        outputs: Sequence[Meta], reach: dict[int, set[int]], reusable: set[int], steady: list[int],
    ) -> None:  # fmt: skip
        """The `steady` inputs keep their addresses from call to call."""
        self._model, self._cache, self._device = model, cache, device
        self._inputs, self._outputs, self._reach = inputs, outputs, reach
        # The outputs through which any number of backward passes may go.
        self.reusable = reusable
        self._converted = [at for at, meta in enumerate(inputs) if not crosses_as_it_is(meta, device)]
        self._steady = [at for at in steady if at not in self._converted]
        self._orders = [meta.order for meta in inputs]
        self.untracked = [at for at in range(len(outputs)) if at not in reach]
        self.expected = tuple(reach)
        self._splits: dict[tuple[int, ...], _Split] = {}
        self._gradients: dict[tuple[int, ...], tuple[list[int], Differentiable]] = {}
        self._variables: dict[tuple[int, ...], list[int]] = {}
        self._plain: Program | None = None
        self._room = Room(cache, device)
        # The inputs whose memory the backward pass reads, even if `data` has been given other memory since.
        self.viewed: list[int] = []
        # The outputs that PyTorch's own backward pass would read, where ours has its own values.
        self.saved_results: list[int] = []
        # Whether the forward pass saves nothing, at any sizes and at each that has been met.
        self.recomputes, self._is_short = False, dict[Bindings, bool]()

    def _target(self) -> TorchDevice:
        return (
            self._cache.device(self._device).interleaved().with_steady([_FIRST + at for at in self._steady])
        )

    def variables(self, seeded: tuple[int, ...]) -> list[int]:
        """The last first: a program works toward its results in order, and that one frees memory soonest."""
        if seeded not in self._variables:
            self._variables[seeded] = sorted(set().union(*(self._reach[at] for at in seeded)), reverse=True)
        return self._variables[seeded]

    def split(self, seeded: tuple[int, ...]) -> _Split:
        if seeded not in self._splits:
            variables, device, pool = self.variables(seeded), self._device, self._cache.pool
            positions = [_FIRST + at for at in variables]
            with self._cache.progress.during():
                forward, backward, reads = self._model.split(self._target(), seeded, positions)
            gradients = [self._inputs[at].densely() for at in variables]
            programs = (
                Program(forward, device, self._outputs, pool, saves=True),
                Program(backward, device, gradients, pool),
            )
            self._splits[seeded] = _Split(*programs, reads[_FIRST:])
        return self._splits[seeded]

    def gradient(self, seeded: tuple[int, ...]) -> tuple[list[int], "Differentiable"]:
        """The inputs that it reads, and the module."""
        if seeded not in self._gradients:
            variables = self.variables(seeded)
            model = self._model.gradient(
                self._cache.device(self._device), seeded, [_FIRST + at for at in variables]
            )
            inputs = [*self._inputs, *(self._outputs[at] for at in seeded)]
            sources = {*variables, *range(len(self._inputs), len(inputs))}
            outputs, reach = (
                [self._inputs[at].densely() for at in variables],
                dict.fromkeys(range(len(variables)), sources),
            )
            reads = [at - _FIRST for at in model.read_inputs if _FIRST <= at < _FIRST + len(self._inputs)]
            self._gradients[seeded] = (
                reads,
                Differentiable(model, self._cache, self._device, inputs, outputs, reach, set(), self._steady),
            )
        return self._gradients[seeded]

    def plain(self) -> Program:
        if self._plain is None:
            target = self._target()
            with self._cache.progress.during():
                self._plain = Fitted(self._model.program, target, self._device, self._outputs, self._cache)
        return self._plain

    def programs(self) -> list[Program]:
        """Those of the forward and the backward pass."""
        if self.recomputes or self._cache.saves_nothing:
            return [self.plain(), self.gradient(self.expected)[1].plain()]
        split = self.split(self.expected)
        return [split.forward, split.backward]

    def saves(self, bindings: Bindings) -> bool:
        """Whether the forward pass keeps values for the backward pass, which otherwise starts again."""
        if self.recomputes or self._cache.saves_nothing:
            return False
        if bindings not in self._is_short:
            programs = self.programs()
            needed = sum(program.plan(bindings).bytes for program in programs)
            needed += max(program.native.peak_memory(bindings) for program in programs)
            self._is_short[bindings] = self._room.if_short(needed) is not None
        return not self._is_short[bindings]

    def fed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = list(inputs)
        for at in self._converted:
            tensors[at] = as_stored(tensors[at], self._orders[at], self._device)
        return tensors

    def as_input(self, at: int, tensor: Tensor) -> Tensor:
        return as_stored(tensor, self._orders[at], self._device)

    def as_output(self, at: int, tensor: Tensor) -> Tensor:
        return as_stored(tensor, self._outputs[at].order, self._device)

    def like_input(self, at: int, tensor: Tensor) -> Tensor:
        """A tensor of any layout in the input's own, with its history."""
        order = self._orders[at]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return tensor.resolve_conj().resolve_neg().permute(order).contiguous().permute(inverse)

    def apply(
        self, numbers: list[float], bindings: Bindings, inputs: Sequence[Tensor], known: Known | None = None
    ) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            return _Node.apply(self, numbers, bindings, known, _ANCHOR, *inputs)  # type: ignore[no-any-return]
        fed = self.fed(inputs)
        return self.plain().run(numbers, bindings, list(map(address_of, fed)))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Node(torch.autograd.Function):
    """It keeps its own saved values, as separate outputs may have separate backward passes."""

    @staticmethod
    def forward(
        ctx: Any, module: Differentiable, numbers: list[float], bindings: Bindings, known: Known | None,
        _: Tensor, *inputs: Tensor,
    ) -> Any:  # fmt: skip
        fed = inputs if known else module.fed(inputs)
        addresses, ctx.known, ctx.saved, ctx.views = list(map(address_of, fed)), known, None, None
        if known:
            outputs, known.outputs, ctx.checksums = known.outputs, (), checksums(inputs, known.watched)
        elif module.saves(bindings):
            forward = module.split(module.expected).forward
            ctx.saved = forward.room_to_save(bindings, module._cache.slabs)
            outputs = forward.run(numbers, bindings, addresses, saved=ctx.saved.addresses)
            ctx.views = {at: inputs[at].detach() for at in module.viewed}
        else:
            outputs = module.plain().run(numbers, bindings, addresses)
        ctx.module, ctx.numbers, ctx.bindings, ctx.addresses = module, numbers, bindings, addresses
        ctx.inputs, ctx.versions = inputs, list(map(_version, inputs))
        ctx.expected, ctx.unused = module.expected, set(module._reach)
        # Under a checkpoint, PyTorch would compute them again.
        watched = [] if module.recomputes or module._cache.saves_nothing else module.saved_results
        ctx.results = {at: (y := outputs[at].detach(), _fingerprint(y)) for at in watched}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[at] for at in module.untracked))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        module: Differentiable = ctx.module
        given = {at: seed for at, seed in enumerate(seeds) if seed is not None and at in module._reach}
        seeded, gradients = tuple(given), list[Tensor | None]([None] * len(ctx.addresses))
        if module.variables(seeded):
            if ctx.inputs is None:
                raise RuntimeError(SECOND_TIME)
            _check_results(ctx, seeded)
            is_saved = seeded == ctx.expected and ctx.saved is not None and not torch.is_grad_enabled()
            found = _foreseen(ctx, module, given) or (_from_saved if is_saved else _from_inputs)(
                ctx, module, given
            )
            for at, gradient in zip(module.variables(seeded), found, strict=True):
                gradients[at] = gradient
            module.expected = seeded
        if not _private.keeps_graph():
            ctx.unused -= given.keys() - module.reusable
            ctx.saved, ctx.views = (None, None) if seeded else (ctx.saved, ctx.views)
            if not ctx.unused:
                ctx.inputs, ctx.known, ctx.results = None, None, {}
        return None, None, None, None, None, *gradients


def _check_unchanged(ctx: Any, at: int, is_known_to_differ: bool = False) -> None:
    if _version(x := ctx.inputs[at]) != ctx.versions[at] or is_known_to_differ:
        raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(x.shape)} that a compiled call has read")


def _check_results(ctx: Any, seeded: tuple[int, ...]) -> None:
    for y, before in filter(None, map(ctx.results.get, seeded)):
        if _fingerprint(y) != before:
            raise RuntimeError(
                f"{_MODIFIED}: a result of shape {tuple(y.shape)} of a compiled call; change a copy of it"
            )


def _fingerprint(y: Tensor) -> tuple[int, Any]:
    return _version(y), checksum(y)


def _foreseen(ctx: Any, module: Differentiable, seeds: dict[int, Tensor]) -> Sequence[Tensor] | None:
    if not ctx.known:
        return None
    sums = checksums(ctx.inputs, list(ctx.checksums))
    if sums != ctx.checksums or list(map(_version, ctx.inputs)) != ctx.versions:
        for at in (at for at, is_read in enumerate(module.split(tuple(seeds)).reads) if is_read):
            _check_unchanged(ctx, at, sums.get(at) != ctx.checksums.get(at))
    return ctx.known.gradients(seeds, ctx.inputs)  # type: ignore[no-any-return]


def _from_saved(ctx: Any, module: Differentiable, seeds: dict[int, Tensor]) -> Sequence[Tensor]:
    split, addresses = module.split(ctx.expected), list(ctx.addresses)
    held = [module.as_output(at, seed) for at, seed in seeds.items()]
    later = [*ctx.saved.addresses, *map(address_of, held)]
    for at, is_read in enumerate(split.reads):
        if is_read:
            _check_unchanged(ctx, at)
            x = ctx.views.get(at, ctx.inputs[at])
            if address_of(x) != addresses[at] or at in module._converted:
                held.append(module.as_input(at, _same_kind(module, at, x)))
                addresses[at] = address_of(held[-1])
    return split.backward.run(ctx.numbers, ctx.bindings, addresses + later)


def _from_inputs(ctx: Any, module: Differentiable, seeds: dict[int, Tensor]) -> Sequence[Tensor]:
    reads, gradient = module.gradient(tuple(seeds))
    for at in reads:
        _check_unchanged(ctx, at)
    given = [*(_same_kind(module, at, x) for at, x in enumerate(ctx.inputs)), *seeds.values()]
    return gradient.apply(
        ctx.numbers, ctx.bindings, [gradient.like_input(*pair) for pair in enumerate(given)]
    )


def _same_kind(module: Differentiable, at: int, tensor: Tensor) -> Tensor:
    """`tensor.data = ...` changes a tensor without a trace."""
    meta = module._inputs[at]
    if tensor.dtype != meta.dtype or (meta.is_static and tensor.shape != meta.shape):
        raise RuntimeError(
            f"a tensor of shape {meta.shape} has changed its shape or type since a compiled call read it"
        )
    return tensor
