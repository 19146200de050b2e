"""A capture compiled with an optimizer, whose state it shares."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_globals

from anfora._native import Error
from anfora.torch._counters import Counters
from anfora.torch._optimizers import Algorithm
from anfora.torch._program import address_of, check_apart
from anfora.torch._step import Variant
from anfora.torch._tape import as_real
from anfora.torch._watch import Watch

_GRADIENT_SUM = "gradient_sum"


class Update:
    """Holds for one arrangement of parameters in groups.

    A part is those parameters of a group that have had equally many updates, and so share all their
    hyper-parameters.
    """

    def __init__(
        self,
        variant: Variant,
        optimizer: Optimizer,
        algorithm: Algorithm,
        clips: bool,
        micro_batches: int,
        gradient_sums: dict[Tensor, Tensor],
        rank: int | None,
    ) -> None:
        self._capture = capture = variant.capture
        self._optimizer, self._algorithm, self._gradient_sums = optimizer, algorithm, gradient_sums
        self._switches = list(map(algorithm.switched_on, optimizer.param_groups))
        self._members = self._find_members()
        parts: dict[tuple[int, float], list[int]] = {}
        for group, members in enumerate(self._members):
            for at in members:
                parts.setdefault((group, self._updates_of(capture.weights[at])), []).append(at)
        specs = [(members, algorithm.name, self._switches[group]) for (group, _), members in parts.items()]
        self.recipe = specs, clips, micro_batches
        update, accumulate, self._slots, trained = capture.model.training(variant.device, *self.recipe, rank)
        if not trained:
            raise Error("the loss depends on no parameter of the optimizer that requires a gradient")
        self.update = variant.program(update)
        self.accumulate = variant.program(accumulate) if accumulate else self.update
        self.trained = [capture.weights[at] for at in trained]
        self._parts = [
            (group, sorted(set(members).intersection(trained))) for (group, _), members in parts.items()
        ]
        self._lend()

    def _find_members(self) -> list[list[int]]:
        """For each of the optimizer's groups, its trainable parameters' places among the weights."""
        capture = self._capture
        places = {id(weight): at for at, weight in enumerate(capture.weights) if weight.requires_grad}
        groups = [list(map(id, group["params"])) for group in self._optimizer.param_groups]
        listed = {identity for group in groups for identity in group}
        if len(listed) != sum(map(len, groups)):
            raise Error("the optimizer lists a parameter twice")
        for tensor, name in zip(capture.copied, capture.copied_names, strict=True):
            if tensor.requires_grad and id(tensor) in listed:
                raise Error(
                    f"`{name}` cannot be trained: it must be dense in memory, and on {capture.device}"
                )
        return [[places[identity] for identity in group if identity in places] for group in groups]

    def _updates_of(self, parameter: Tensor) -> float:
        """For an optimizer that does not count, whether there has been any."""
        state = self._optimizer.state.get(parameter, {})
        return (
            float(state.get("step", 0))
            if self._algorithm.counts
            else state.get("momentum_buffer") is not None
        )

    def _read_counts(self) -> bool:
        """Whether the parts still hold."""
        weights = self._capture.weights
        counts = [{self._updates_of(weights[at]) for at in members} or {0.0} for _, members in self._parts]
        self._counts = [min(part) for part in counts]
        self._counters.note()
        return all(len(part) == 1 for part in counts)

    def _lend(self) -> bool:
        """Finds the optimizer's state. What it lacks is made now, and given to it after the first update."""
        capture, optimizer = self._capture, self._optimizer
        if any(map(len, self._hooks())):
            raise Error("hooks on the optimizer's step are not supported")
        groups = {at: optimizer.param_groups[group] for group, members in self._parts for at in members}
        self._new_state: list[tuple[Tensor, str, Tensor]] = []
        counters = [
            self._counter(capture.weights[at], g) for at, g in groups.items() if self._algorithm.counts
        ]
        self._counters = Counters(counters)
        slots = [
            self._slot(capture.weights[at], capture.names[at], name, groups[at]) for at, name in self._slots
        ]
        lent = capture.weights + slots
        self._addressed = lent + counters
        self._written = capture.written_weights + self.trained + slots
        check_apart(
            lent, capture.names + [f"{capture.names[at]}.{n}" for at, n in self._slots], self._written
        )
        self._addresses = list(map(address_of, self._addressed))
        # While these live, nothing of another size can take a slot's address.
        self._held = [slot.detach() for slot in slots]
        self.update.native.lend(self._addresses[: len(lent)])
        self.accumulate.native.lend(self._addresses[: len(lent)])
        self._watch_optimizer()
        return self._read_counts()

    def _hooks(self) -> list[Any]:
        own = [self._optimizer._optimizer_step_pre_hooks, self._optimizer._optimizer_step_post_hooks]
        return [
            *own,
            optimizer_globals._global_optimizer_pre_hooks,
            optimizer_globals._global_optimizer_post_hooks,
        ]

    def _counter(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        counter = self._optimizer.state.get(parameter, {}).get("step")
        if not isinstance(counter, Tensor):
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            counter = torch.full((), counter or 0, dtype=torch.float32, device=device)
            self._new_state.append((parameter, "step", counter))
        return counter

    def _slot(self, parameter: Tensor, owner: str, name: str, group: dict[str, Any]) -> Tensor:
        """A tensor that lies in memory as its parameter does."""
        is_sum = name == _GRADIENT_SUM
        slot = (
            self._gradient_sums.get(parameter)
            if is_sum
            else self._optimizer.state.get(parameter, {}).get(name)
        )
        if slot is not None and slot.shape != parameter.shape:
            raise Error(f"the optimizer's `{name}` for `{owner}` has the shape {tuple(slot.shape)}")
        if slot is not None and _layout(slot) == _layout(parameter):
            return slot
        fresh = torch.empty_like(parameter, requires_grad=False)
        if slot is not None:
            fresh.copy_(slot)
        else:
            as_real(fresh).fill_(
                group[self._algorithm.initial[name]] if name in self._algorithm.initial else 0
            )
        if is_sum:
            self._gradient_sums[parameter] = fresh
        elif slot is not None:
            self._optimizer.state[parameter][name] = fresh
        else:
            self._new_state.append((parameter, name, fresh))
        return fresh

    def _watch_optimizer(self) -> None:
        optimizer, watch = self._optimizer, Watch()
        watch.entries(vars(optimizer), ["state", "param_groups"])
        watch.length(optimizer.param_groups)
        for hooks in self._hooks():
            watch.length(hooks)
        for group in optimizer.param_groups:
            watch.entries(group, ["params"])
            watch.length(group["params"])
        watch.entries(optimizer.state, self.trained)
        for parameter in self.trained:
            watch.dictionary(optimizer.state.get(parameter, {}))
        self._watch = watch

    def refresh(self) -> bool:
        """Follows what has been done to the optimizer. False if it now needs another program."""
        if list(map(self._algorithm.switched_on, self._optimizer.param_groups)) != self._switches:
            return False
        if not self._watch.holds() or list(map(address_of, self._addressed)) != self._addresses:
            return self._find_members() == self._members and self._lend()
        return self._counters.are_as_noted() or self._read_counts()

    def hyper(self) -> list[dict[str, float]]:
        groups, hyper = self._optimizer.param_groups, self._algorithm.hyper
        return [
            hyper(groups[group], count) for (group, _), count in zip(self._parts, self._counts, strict=True)
        ]

    def finish(self) -> None:
        """Leaves the optimizer as its own step would have."""
        optimizer: Any = self._optimizer
        # Schedulers look at this.
        optimizer._opt_called = True
        increment_version(self._written)
        if self._new_state:
            for parameter, name, value in self._new_state:
                optimizer.state[parameter][name] = value
            self._new_state = []
            self._watch_optimizer()
        self._counts = [count + 1 for count in self._counts]
        self._counters.advance()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.device, strides
