"""Records the step of a stock optimizer as one call for each parameter, in place of a dozen."""

import functools
import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from anfora._native import Error, Guards, optimizer_slots
from anfora.torch import _private
from anfora.torch._record.actions import Listing, Step
from anfora.torch._record.algorithms import Algorithm
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.counters import Counters
from anfora.torch._record.leap import Leap
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.stand_in import StandIn
from anfora.torch._record.stock import are_stock, is_stock
from anfora.torch._tape.call import Call
from anfora.torch._tape.meta import as_real
from anfora.torch._tape.operators import Intrinsic, aten, operator_of
from anfora.torch._tape.rules import Refusal

_MAX_UPDATES, _MAX_LEAPS, _IDLE_CALLS = 64, 8, 2
_STACK = Intrinsic(
    "intrinsic stack", lambda *numbers: torch.empty(len(numbers), dtype=torch.float64, device="cpu")
)


@functools.cache
def _operator(words: tuple[str, ...]) -> Intrinsic:
    return Intrinsic(
        " ".join(("intrinsic update", *words)), lambda hyper, gradient, *state: state, writes=True
    )


class Update:
    """The step of an optimizer for one choice of parameters. It makes any state that they lack.

    A part is those parameters of a group that have had equally many updates, and so share their scalars.
    """

    def __init__(self, optimizer: Optimizer, algorithm: Algorithm, members: list[list[Tensor]]) -> None:
        self.optimizer, self._algorithm, self.last_call = optimizer, algorithm, 0
        self._forms, self._momenta = self._shaping()
        parts: dict[tuple[int, float], list[list[Tensor]]] = {}
        self.counters: list[Tensor] = []
        self._guards = Guards()
        for at, (group, parameters) in enumerate(zip(optimizer.param_groups, members, strict=True)):
            slots = dict(optimizer_slots(algorithm.settings(group)))
            for parameter in parameters:
                count = self._count(parameter)
                parts.setdefault((at, count), []).append([parameter, *self._state(parameter, group, slots)])
        self._groups, self._counts = [at for at, _ in parts], [count for _, count in parts]
        # Each part's operator, and for each of its parameters that parameter and its slots.
        self.parts = [(_operator(self._forms[at]), states) for (at, _), states in parts.items()]
        self.momenta = [self._momenta[at] for at in self._groups]
        self.tensors = [x for _, states in self.parts for state in states for x in state]
        # For some places in the tree of calls, the slots of the parameters and gradients, and what followed.
        self.leaps: dict[Call, tuple[list[int], Leap]] = {}
        self._guards.entries(vars(optimizer), {"state", "param_groups", "grad_scale", "found_inf"})
        self._guards.entries(
            optimizer.state, {parameter for parameters in members for parameter in parameters}
        )
        # While these guards hold, no group's form has changed.
        self._settings = Guards()
        self._settings.items(optimizer.param_groups)
        keys = algorithm.shaping_keys
        for group in optimizer.param_groups:
            self._settings.entries(group, keys)
        if any(isinstance(group.get(name), Tensor) for group in optimizer.param_groups for name in keys):
            # A tensor changes in place, so this guard never holds.
            self._settings.result(object)
        self._counters = Counters(self.counters)
        for counter in self.counters:
            self._guards.result(counter.data_ptr)

    def _shaping(self) -> tuple[list[tuple[str, ...]], list[int | None]]:
        groups, algorithm = self.optimizer.param_groups, self._algorithm
        return list(map(algorithm.form, groups)), list(map(algorithm.momentum_in_gradients, groups))

    def _count(self, parameter: Tensor) -> float:
        """For an optimizer that does not count, whether there has been any update."""
        state = self.optimizer.state.get(parameter, {})
        return (
            float(state.get("step", 0))
            if self._algorithm.counts
            else state.get("momentum_buffer") is not None
        )

    def _state(self, parameter: Tensor, group: dict[str, Any], slots: dict[str, float]) -> list[Tensor]:
        algorithm = self._algorithm
        if not (slots or algorithm.counts):
            return []
        state = self.optimizer.state[parameter]
        if algorithm.counts:
            if not isinstance(state.get("step"), Tensor):
                device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
                is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
                dtype = torch.float64 if is_double else torch.float32
                state["step"] = torch.full((), state.get("step", 0), dtype=dtype, device=device)
            self.counters.append(state["step"])
        for name, initial in slots.items():
            if state.get(name) is None:
                state[name] = torch.empty_like(parameter, requires_grad=False)
                as_real(state[name]).fill_(initial)
            if state[name].shape != parameter.shape:
                shapes = f"{tuple(state[name].shape)}, and its parameter {tuple(parameter.shape)}"
                raise Error(f"the optimizer's `{name}` has the shape {shapes}")
        self._guards.dictionary(state)
        return [state[name] for name in slots]

    def holds(self) -> bool:
        is_same = self._settings.hold() or self._shaping() == (self._forms, self._momenta)
        if not (is_same and self._guards.hold()):
            return False
        if self._counters.are_as_noted():
            return True
        counts = [{self._count(state[0]) for state in states} for _, states in self.parts]
        self._counts = list(map(min, counts))
        if holds := all(len(part) == 1 for part in counts):
            self._counters.note()
        return holds

    def numbers(self, earlier: int = 0) -> list[list[float]]:
        """The hyperparameters of each part's next update, or of an earlier one."""
        groups, of = self.optimizer.param_groups, self._algorithm.hyperparameters
        return [of(groups[at], count - earlier) for at, count in zip(self._groups, self._counts, strict=True)]

    def put_numbers(self, numbers: list[float], positions: list[int]) -> None:
        for position, own in zip(positions, self.numbers(), strict=True):
            numbers[position : position + len(own)] = own

    def advance(self, count: int = 1) -> None:
        self._counts = [earlier + count for earlier in self._counts]
        self._counters.advance(count)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Unlike a read of `param_groups`, this lets a call be skipped while its learning rate changes."""
    if (recorder := active.recorder) and isinstance(vars(optimizer).get("param_groups"), list):
        recorder.actions.append(Listing(optimizer))
    elif recorder:
        recorder.is_whole = False
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def zero_grad(
    recorder: Recorder, original: Callable[..., None], optimizer: Optimizer, set_to_none: bool = True
) -> None:
    if not (set_to_none and is_stock(original)):
        return recorder.relay(original, optimizer, set_to_none)
    for parameter in parameters_of(optimizer):
        recorder.store_grad(parameter, None)


def keep_state(optimizer: Optimizer, *_: Any) -> None:
    """A hook before any optimizer's step, so that a step which fails leaves the state as it was."""
    if not (recorder := active.recorder):
        return
    # A loop inside the call then gives the same tape again and again.
    if id(optimizer) in recorder.pending.stepped:
        recorder.flush()
    recorder.pending.stepped[id(optimizer)] = optimizer
    dictionaries = [optimizer.state, *(own for own in optimizer.state.values() if isinstance(own, dict))]
    copies = list(map(dict, dictionaries))

    def restore() -> None:
        for dictionary, copy in zip(dictionaries, copies, strict=True):
            dictionary.clear()
            dictionary.update(copy)

    recorder.pending.undo.append(restore)
    if recorder.rehearsal:
        recorder.rehearsal.undo.append(restore)


def settings_of(optimizer: Optimizer) -> list[Any]:
    values = [value for group in optimizer.param_groups for value in group.values()]
    return [x for value in values for x in (value if type(value) is tuple else [value])]


def step(
    kind: type[Optimizer], algorithm: Algorithm, recorder: Recorder, original: Callable[..., Any],
    optimizer: Optimizer, closure: Any = None,
) -> Any:  # fmt: skip
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = recorder.relay(closure)
    is_scaled = "grad_scale" in vars(optimizer) or "found_inf" in vars(optimizer)
    is_usual = not (is_scaled or recorder.is_eager or torch.is_grad_enabled())
    is_usual = (
        is_usual and not _is_altered(recorder, kind, optimizer) and are_stock(recorder, original.__globals__)
    )
    with recorder.lock, _private.DisableTorchFunction():
        is_recorded = is_usual and _record(recorder, optimizer, algorithm)
    if not is_recorded:
        recorder.relay(original, optimizer)
    return loss


def _is_altered(recorder: Recorder, kind: type[Optimizer], optimizer: Optimizer) -> bool:
    if recorder.observer and recorder.observer.is_on:
        recorder.observer.snapshot.visit(names=["_init_group"])
    if not (stock := getattr(kind, "_init_group", None)):
        # FTRL has none, and a subclass may have changed anything of it.
        return type(optimizer) is not kind
    # Dynamo wraps it in each class.
    own = inspect.unwrap(getattr(type(optimizer), "_init_group"))  # noqa: B009
    return own is not inspect.unwrap(stock) or not is_stock(stock) or "_init_group" in vars(optimizer)


def _record(recorder: Recorder, optimizer: Optimizer, algorithm: Algorithm) -> bool:
    """False, with nothing done, where the optimizer's own code must run."""
    settings = [x for x in settings_of(optimizer) if isinstance(x, Tensor)]
    if any(isinstance(x, StandIn) or recorder.pending.writers_of(x) for x in settings):
        recorder.flush()
    pending = recorder.pending
    gradients: dict[int, Any] = {}
    members: list[list[Tensor]] = []
    for group in optimizer.param_groups:
        found = {id(p): dx for p in group["params"] if (dx := recorder.grad_or_slot(p)) is not None}
        members.append([p for p in group["params"] if id(p) in found])
        gradients |= found
    # A parameter that is listed twice is updated twice.
    if len(gradients) < sum(map(len, members)):
        return False
    try:
        slots = [
            x if type(x) is int else recorder.slot(x)
            for parameters in members
            for p in parameters
            for x in (p, gradients[id(p)])
        ]
    except Foreign:
        return False
    with _private.DisableTorchDispatch():
        update = _update_for(recorder, optimizer, algorithm, members)
        if update is None or not pending.slots.keys().isdisjoint(map(id, update.counters)):
            return False
        numbers = update.numbers()
        for counter in update.counters if recorder.rehearsal else ():
            recorder.note_change(counter, of_values=True)
        update.advance()
    pending.undo.append(functools.partial(update.advance, -1))
    start, first = pending.at, len(pending.run.numbers)
    if (known := update.leaps.get(start)) and known[0] == slots and known[1].fits(pending):
        known[1].take(pending)
        pending.run.numbers[first:] = [number for part in numbers for number in part]
    else:
        _operate(recorder, update, numbers)
        update.leaps = dict(
            [*update.leaps.items(), (start, (slots, Leap(pending, start, first, update.tensors)))][
                -_MAX_LEAPS:
            ]
        )
    positions = list(accumulate(map(len, numbers), initial=first))[:-1]
    recorder.actions += [Listing(optimizer), Step(update, positions)]
    return True


def _update_for(
    recorder: Recorder, optimizer: Optimizer, algorithm: Algorithm, members: list[list[Tensor]]
) -> Update | None:
    updates: dict[Any, Update] = recorder.cache.optimizers
    key = id(optimizer), *(tuple(map(id, own)) for own in members)
    if (update := updates.get(key)) and update.holds():
        update.last_call = recorder.cache.calls
        return update
    parameters = [p for parameters in members for p in parameters]
    state = [x for p in parameters for x in optimizer.state.get(p, {}).values()]
    if any(isinstance(x, StandIn) for x in parameters + state):
        return None
    for other, update in list(updates.items()):
        # An optimizer that has been replaced must not keep its state alive.
        is_idle = update.optimizer is not optimizer and update.last_call < recorder.cache.calls - _IDLE_CALLS
        if is_idle or len(updates) == _MAX_UPDATES:
            del updates[other]
    updates[key] = Update(optimizer, algorithm, members)
    updates[key].last_call = recorder.cache.calls
    # A skipped call would not make the state.
    recorder.is_whole &= len(state) == sum(len(optimizer.state.get(p, ())) for p in parameters)
    return updates[key]


def _operate(recorder: Recorder, update: Update, numbers: list[list[float]]) -> None:
    for (operator, states), values, position in zip(update.parts, numbers, update.momenta, strict=True):
        hyper = recorder.operate(_STACK, [values], {})
        for state in states:
            result = recorder.operate(operator, [[hyper, recorder.grad_of(state[0]), *state]], {})
            if isinstance(result, Refusal):
                raise Error(f"{recorder.origin()}: the optimizer's state is unfit, for {result.what}")
            if position is not None and len(state) > 1:
                momentum = recorder.operate(operator_of(aten.select.int), [hyper, 0, position], {})
                operands = [recorder.grad_of(state[0]), state[1], momentum]
                recorder.operate(operator_of(aten.addcmul_.default), operands, {})
