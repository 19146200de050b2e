"""Records `backward` and `autograd.grad`. What cannot be recorded, mistakes included, is left to PyTorch."""

import inspect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anfora.torch import _private
from anfora.torch._record import direct_backward
from anfora.torch._record.actions import Leaf
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._record.stock import are_stock
from anfora.torch._tape.call import Call, Grad, Kind, Name, tensors_in
from anfora.torch._tape.operators import aten, operator_of
from anfora.torch._tape.tape import Tape, history, leading_to

_ONES = operator_of(aten.ones_like.default)
_OF_ENGINE = {"_current_graph_task_id", "_will_engine_execute_node", "queue_callback"}


class _Route(NamedTuple):
    roots: list[Name]
    targets: list[Name]
    # The nodes from which a gradient reaches a target.
    useful: set[Name]
    # The custom functions on the way, the latest first.
    customs: list[Call]


def _route(
    outputs: Sequence[int], inputs: Sequence[int] | None, only_leaves: bool, tape: Tape
) -> _Route | None:
    roots = [node for slot in outputs if (node := tape.node(slot))]
    nodes = history(roots)
    asked = [node for slot in inputs or () if (node := tape.node(slot))]
    targets = [node for node in nodes if node.is_leaf] if inputs is None else asked
    useful = leading_to(targets, nodes).intersection(nodes)
    passed = [node for node in nodes if not useful.isdisjoint(node.sources)]
    customs = list(dict.fromkeys(node.call for node in reversed(passed) if node.call.kind is Kind.CUSTOM))
    may_go_on = inputs is None or any(node.call.kind is Kind.BORROW for node in targets)
    if (
        (len(roots), len(asked)) != (len(outputs), len(inputs or ()))
        or (may_go_on and any(node.is_outer for node in nodes))
        or ((customs or only_leaves) and not all(node.is_leaf for node in targets))
        or any(node.is_freed for node in passed)
        or tape.spoilt(passed)
    ):
        return None
    return _Route(
        [node.name for node in roots],
        [node.name for node in targets],
        {node.name for node in useful},
        customs,
    )


class _Differentiating:
    """The modes of autograd's engine."""

    def __init__(self, creates_graph: bool) -> None:
        self._has_grad, self._had_grad = creates_graph, torch.is_grad_enabled()
        self._autocast: Any = _private.DisableAutocast()

    def __enter__(self) -> None:
        _private.set_grad_enabled(self._has_grad)
        self._autocast.__enter__()

    def __exit__(self, *_: object) -> None:
        self._autocast.__exit__(None, None, None)
        _private.set_grad_enabled(self._had_grad)


class _Pass:
    """It goes in pieces, since Python runs the backward pass of each custom function."""

    def __init__(self, recorder: Recorder, route: _Route, retains: bool) -> None:
        self._recorder, self._route, self._retains = recorder, route, retains
        self.gradients: dict[Name, Tensor] = {}
        # The names of those that the user's code may hold too.
        self.shared: set[Name] = set()
        # A flush midway gives the edges of these in PyTorch's graph, where the pass must then go on.
        self.names: list[Name] = []
        self.edges: dict[Name, GradientEdge] | None = None

    def _add(self, name: Name, gradient: Tensor, is_shared: bool = True) -> None:
        if name in self._route.useful:
            earlier = self.gradients.get(name)
            self.gradients[name] = gradient if earlier is None else earlier + gradient
            (self.shared.add if is_shared and earlier is None else self.shared.discard)(name)

    def run(self, seeds: Sequence[Tensor]) -> None:
        recorder, route = self._recorder, self._route
        for name, seed in zip(route.roots, seeds, strict=True):
            self._add(name, seed)
        for custom in route.customs:
            self._piece(custom.depth)
            given = [self.gradients.pop((custom, slot), None) for slot in custom.results]
            if all(gradient is None for gradient in given):
                continue
            sources = recorder.pending.ask(("sources", custom), partial(_sources, custom))
            customs, self.names = recorder.pending.run.customs, [*self.gradients, *filter(None, sources)]
            recorder.passes.append(self)
            try:
                found = customs[custom].backward(recorder, given)
            finally:
                recorder.passes[:] = [other for other in recorder.passes if other is not self]
            if not self._retains:
                customs[custom].release()
            for source, gradient in zip(sources, found, strict=True):
                if source and gradient is not None:
                    self._add(source, gradient)
            if self.edges is not None:
                return
        self._piece(0)

    def _piece(self, floor: int) -> None:
        """Carries the gradients down to the nodes that are no deeper than `floor`, or have no sources."""
        recorder, route = self._recorder, self._route

        def is_end(name: Name) -> bool:
            return name[0].depth <= floor or name[0].kind in (Kind.BORROW, Kind.WATCH)

        def frontier(tape: Tape) -> tuple[Name, ...]:
            nodes = history(
                map(tape.node_named, roots), lambda x: x.name in route.useful and not is_end(x.name)
            )
            wanted = route.useful if floor else route.useful.intersection(route.targets)
            return tuple(x.name for x in nodes if x.name in wanted and (not floor or is_end(x.name)))

        if not (roots := tuple(name for name in self.gradients if not is_end(name))):
            return
        variables = recorder.pending.ask(("frontier", roots, floor, tuple(route.targets)), frontier)
        seeds = [recorder.slot(self.gradients.pop(name)) for name in roots]
        found = recorder.add(
            Kind.GRAD, Grad(roots, variables, bool(floor), self._retains), seeds, len(variables)
        )
        for name, gradient in zip(variables, found, strict=True):
            self._add(name, gradient, is_shared=False)


def _sources(custom: Call, tape: Tape) -> list[Name | None]:
    return [node.name if node else None for node in tape.inputs_of(custom)]


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _has_hidden_hooks(leaf: Tensor) -> bool:
    """Whether there are any on the node that accumulates its gradient. A handle leads to the others."""
    node = get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def _needs_engine(function: Any) -> bool:
    """Whether it asks autograd's engine for something, as the hooks of `register_multi_grad_hook` do."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return code is not None and not _OF_ENGINE.isdisjoint(code.co_names)


def _begin(
    recorder: Recorder, outputs: list[Any], seeds: Any, inputs: list[Any] | None, accumulates: bool
) -> tuple[_Route, list[Tensor], list[Tensor | None]] | None:
    """The route, the seeds, and the tensor that each target is, if Python still holds it."""
    seeds = [None] * len(outputs) if seeds is None else _listed(seeds)
    if recorder.is_eager or len(seeds) != len(outputs) or inputs == [] or not outputs:
        return None
    if not all(isinstance(x, Tensor) for x in [*outputs, *(inputs or ())]):
        return None
    for y, seed in zip(outputs, seeds, strict=True):
        is_implicit = seed is None and y.is_floating_point() and y.numel() == 1
        if not (is_implicit or (isinstance(seed, Tensor) and (seed.shape, seed.dtype) == (y.shape, y.dtype))):
            return None
    try:
        asked = None if inputs is None else tuple(map(recorder.slot, inputs))
        slots = tuple(map(recorder.slot, outputs)), asked
        for seed in tensors_in(seeds):
            recorder.slot(seed)
    except Foreign:
        return None
    pending = recorder.pending
    route = pending.ask(("route", slots, accumulates), partial(_route, *slots, accumulates))
    if route is None or (route.customs and recorder.cache.breaks_in_backward):
        return None
    tensors = [pending.tensor_in(slot) for _, slot in route.targets]
    leaves = [x for x in tensors if x is not None and not isinstance(x, StandIn)]
    hooks = (table.values() for x in leaves for get in direct_backward.HOOKS if (table := get(x)))
    customs = (pending.run.customs[call].backward_function for call in route.customs)
    if any(map(_needs_engine, itertools.chain(customs, *hooks))):
        return None
    shared = [x for x in leaves if x._use_count() > 1]
    if accumulates and shared:
        with recorder.outside():
            if any(map(_has_hidden_hooks, shared)):
                return None
    given = [
        recorder.operate(_ONES, [y], {}) if seed is None else seed
        for y, seed in zip(outputs, seeds, strict=True)
    ]
    return route, given, tensors


def _hooked(recorder: Recorder, tensor: Any, gradient: Tensor) -> Tensor:
    if not isinstance(tensor, StandIn):
        recorder.actions.append(Leaf(tensor))
        for hook in () if tensor._backward_hooks is None else _hooks(recorder, tensor._backward_hooks):
            gradient = gradient if (changed := recorder.relay(hook, gradient)) is None else changed
    return gradient


def _hooks(recorder: Recorder, hooks: dict[int, Any]) -> list[Any]:
    if recorder.observer:
        recorder.observer.visit(hooks)
    return list(hooks.values())


def _accumulate(recorder: Recorder, leaf: Any, gradient: Tensor, is_fresh: bool) -> None:
    is_real, hooked = not isinstance(leaf, StandIn), _hooked(recorder, leaf, gradient)
    if (earlier := recorder.grad_of(leaf)) is None:
        is_own = is_fresh and not (is_real and leaf._backward_hooks)
        recorder.store_grad(leaf, hooked if is_own else torch.empty_like(leaf).copy_(hooked))
    elif torch.is_grad_enabled() or earlier.is_sparse:
        recorder.set_grad(leaf, hooked + earlier)
    else:
        earlier.add_(hooked)
    if is_real and leaf._post_accumulate_grad_hooks is not None:
        for hook in _hooks(recorder, leaf._post_accumulate_grad_hooks):
            recorder.relay(hook, leaf)


def _rest(done: _Pass) -> tuple[list[Any], list[Tensor]]:
    assert done.edges is not None
    names = [name for name in done.gradients if name in done.edges]
    return [done.edges[name] for name in names], [done.gradients[name] for name in names]


def of_tensor(recorder: Recorder, tensor: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    backward(recorder, tensor, gradient, *args, **kwargs)


def backward(
    recorder: Recorder, tensors: Any, grad_tensors: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, inputs: Any = None,
) -> None:  # fmt: skip
    key, start = None, recorder.pending.at
    is_loss = type(tensors) is StandIn and tensors._owner is recorder
    is_stock = are_stock(recorder, vars(torch.autograd), ["backward"])
    if is_stock and is_loss and grad_tensors is None and inputs is None and not create_graph:
        key = direct_backward.key_for(tensors._slot, bool(retain_graph))
        if direct_backward.follow(recorder, key):
            return
    asked = None if inputs is None else _listed(inputs)
    asked = None if inputs == () else asked
    if is_stock and (begun := _begin(recorder, _listed(tensors), grad_tensors, asked, accumulates=True)):
        route, seeds, leaves = begun
        done = _Pass(recorder, route, create_graph if retain_graph is None else retain_graph)
        with _Differentiating(create_graph):
            done.run(seeds)
            if key and not route.customs:
                direct_backward.note(start, key, recorder.pending.at)
            # Autograd reaches the latest leaves first.
            for name, leaf in (
                reversed(list(zip(route.targets, leaves, strict=True))) if done.edges is None else ()
            ):
                if leaf is not None and (gradient := done.gradients.pop(name, None)) is not None:
                    _accumulate(recorder, leaf, gradient, name not in done.shared)
        if done.edges is None:
            return
        tensors, grad_tensors = _rest(done)
    recorder.flush()
    if recorder.rehearsal:
        with recorder.outside():
            recorder.rehearsal.save_leaves(_listed(tensors))
    with recorder.outside():
        torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs=asked)


def grad(
    recorder: Recorder, outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, **options: Any,
) -> Any:  # fmt: skip
    fills = options.get("materialize_grads")
    begun = (
        None
        if options.get("is_grads_batched")
        else _begin(recorder, _listed(outputs), grad_outputs, _listed(inputs), False)
    )
    if begun and (fills or options.get("allow_unused") or begun[0].useful.issuperset(begun[0].targets)):
        route, seeds, _ = begun
        done = _Pass(recorder, route, create_graph if retain_graph is None else retain_graph)
        with _Differentiating(create_graph):
            done.run(seeds)
            if done.edges is None:
                pairs = zip(_listed(inputs), map(done.gradients.get, route.targets), strict=True)
                unused = partial(torch.zeros_like, requires_grad=False) if fills else lambda _: None
                return tuple(unused(x) if dx is None else _hooked(recorder, x, dx) for x, dx in pairs)
        outputs, grad_outputs = _rest(done)
    return recorder.with_values(
        lambda: torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph, create_graph, **options)
    )
