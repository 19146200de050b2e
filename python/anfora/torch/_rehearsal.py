"""Makes real calls, and then puts back all that they have changed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from anfora.torch._record.recorder import Recorder
from anfora.torch._run.cache import Cache
from anfora.torch._run.plan import Plan
from anfora.torch._run.runner import Runner
from anfora.torch._run.segment import Run, Values
from anfora.torch._skip.invocation import Invocation, record_call
from anfora.torch._skip.layers import call_module
from anfora.torch._state.hidden import default_generators, resetter
from anfora.torch._state.observer import Observer
from anfora.torch._tape.meta import Meta


class Rehearsal:
    """With `is_eager`, PyTorch runs the calls. Unless it `finishes`, a call's last flush is only compiled."""

    def __init__(self, cache: Cache, finishes: bool = True, is_eager: bool = False) -> None:
        self._cache, self.finishes, self._is_eager = cache, finishes, is_eager
        self.observer = Observer(self._keep_state)
        self.undo: list[Callable[[], Any]] = []
        # Each plan that has run, or would have, with what it was given.
        self.plans: list[tuple[Plan, Values, Run]] = []
        self._saved: dict[tuple[int, bool], Tensor] = {}

    def __enter__(self) -> "Rehearsal":
        for generator in default_generators():
            self._keep_state(generator)
        return self

    def __exit__(self, *_: object) -> None:
        self.observer.take_back()
        while self.undo:
            self.undo.pop()()

    def make(self, call: Invocation, function: Callable[..., Any]) -> Any:
        recorder = Recorder(self._cache)
        recorder.call_module = call_module
        recorder.rehearsal, recorder.observer, recorder.is_eager = self, self.observer, self._is_eager
        self.observer.visit(call.args, call.kwargs)
        result = record_call(recorder, function, call.args, call.kwargs)
        if self.finishes:
            recorder.flush()
            return result
        try:
            pending = recorder.pending
            self.note_flush(pending.runner(), pending.values({}), pending.run, saves=False)
        finally:
            # A tensor that nothing refers to any more need not be computed.
            del result
            self.observer.take_back()
            recorder.abandon()
        return None

    def _keep_state(self, value: Any) -> None:
        if reset := resetter(value):
            self.undo.append(reset)

    def save(self, tensor: Tensor, of_values: bool) -> None:
        """Saves a tensor's values, or else its storage, its gradient and its `requires_grad`."""
        if (id(tensor), of_values) in self._saved or tensor.layout != torch.strided or tensor.is_inference():
            return
        self._saved[id(tensor), of_values], data = tensor, tensor.data
        if of_values and not Meta.of(data).overlaps:
            values = data.clone()
            self.undo.append(lambda: data.copy_(values))
        elif not of_values and tensor.is_leaf:
            gradient, requires_grad = tensor.grad, tensor.requires_grad

            def restore() -> None:
                tensor.data, tensor.grad, tensor.requires_grad = data, gradient, requires_grad

            self.undo.append(restore)

    def save_leaves(self, outputs: Iterable[Any]) -> None:
        """Saves the leaves whose gradients PyTorch's own backward pass is about to change."""
        nodes, seen = [getattr(y, "grad_fn", None) or getattr(y, "node", None) for y in outputs], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [source for source, _ in node.next_functions]
                if (leaf := getattr(node, "variable", None)) is not None:
                    self.save(leaf, of_values=False)
                    if leaf.grad is not None:
                        self.save(leaf.grad, of_values=True)

    def note_flush(self, runner: Runner, values: Values, run: Run, saves: bool = True) -> None:
        for slot in runner.tape.borrowed if saves else ():
            if slot in runner.tape.writes:
                self.save(values[slot], of_values=True)
        if plan := runner.plan(self._cache, run, is_required=True):
            self.plans.append((plan, values, run))
