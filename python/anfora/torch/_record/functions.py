"""Records custom autograd functions. Their `forward` and `backward` run as Python, like any other code.

`Function.apply` is often bound at import time, so it is its lookup of `forward` that is intercepted.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record.arguments import Foreign, is_frozen_wrapper
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.stand_in import StandIn
from anfora.torch._run.differentiable import SECOND_TIME
from anfora.torch._tape.call import Call, Custom, Kind, tensors_in
from anfora.torch._tape.meta import Meta

_own = type.__getattribute__


def lookup(kind: Any, name: str) -> Any:
    """Stands for the `__getattribute__` of custom functions' classes."""
    value = _own(kind, name)
    # PyTorch keeps for good what it finds in the base classes.
    if (
        name not in ("setup_context", "forward")
        or kind in Function.__mro__
        or not (recorder := active.recorder)
    ):
        return value
    if name == "setup_context":
        # `apply` asks for this while gradients are still on. With any other, `forward` gets no context.
        recorder.applying = kind, torch.is_grad_enabled()
        return functools.partial(_set_up, recorder, value)
    if recorder.applying is None or recorder.applying[0] is not kind:
        return value
    return functools.partial(_forward, recorder, kind, recorder.applying[1])


def _set_up(recorder: Recorder, original: Callable[..., None], context: Any, *args: Any) -> None:
    recorder.applying = None
    if not isinstance(context, BackwardCFunction):
        recorder.relay(original, context, *args)


def _forward(recorder: Recorder, kind: Any, has_grad: bool, /, *args: Any, **kwargs: Any) -> Any:
    recorder.applying = None
    with recorder.lock, _private.DisableTorchFunction(), torch.set_grad_enabled(has_grad):
        return _Application(recorder, kind).run(recorder, args, kwargs)


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()
    # None once a backward pass has freed them.
    to_save: Any = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        if self.to_save is None:
            raise RuntimeError(SECOND_TIME)
        return tuple(self.to_save)


def _among(tensor: Tensor, others: Sequence[Any]) -> int | None:
    return next((at for at, other in enumerate(others) if other is tensor), None)


class _Application:
    def __init__(self, recorder: Recorder, kind: Any) -> None:
        self._kind, self._context, self._rerun = kind, _Context(), recorder.cache.rerun
        # For each argument and result, what is known of it if it is a tensor.
        self._inputs: list[Meta | None] = []
        self._outputs: list[Meta | None] = []
        self._is_tracked: tuple[bool, ...] = ()
        # Which of the saved tensors are results, and which results.
        self._saved_results: dict[int, int] = {}

    def run(self, recorder: Recorder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._kind is not CheckpointFunction:
            return self._apply(recorder, args, kwargs)
        is_tracked = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)

        def once() -> Any:
            with torch.set_grad_enabled(is_tracked), recorder.checkpoint():
                result = recorder.relay(args[0], *args[2:])
            return _each_tensor(result, lambda y: y.view_as(y)) if is_tracked else result

        # Its own backward pass calls the function again.
        twice = functools.partial(self._apply, recorder, args, kwargs)
        return recorder.checkpoints.run(args, once, twice, is_reentrant=True) if is_tracked else once()

    def _apply(self, recorder: Recorder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind, context = self._kind, self._context
        forward, set_up = _own(kind, "forward"), _own(kind, "setup_context")
        takes_context = set_up is _own(Function, "setup_context")
        if kwargs or not takes_context:
            bound = inspect.signature(forward).bind(*[None] * takes_context, *args, **kwargs)
            bound.apply_defaults()
            args = bound.args[takes_context:]
        context.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        is_tracked = torch.is_grad_enabled() and any(context.needs_input_grad)
        with torch.no_grad():
            result = recorder.relay(forward, *[context] * takes_context, *args)
            if not takes_context:
                recorder.relay(set_up, context, args, result)
        if not is_tracked:
            return result
        # In PyTorch 2.11, checkpointing keeps its inputs with a function whose backward pass raises. It sets
        # its hooks only if the result has a history.
        if kind.__module__ == CheckpointFunction.__module__ and kind is not CheckpointFunction:
            return recorder.set_requires_grad(result).clone()
        items = list(result) if isinstance(result, tuple) else [result]
        self._positions = [
            at for at, x in enumerate(args) if isinstance(x, Tensor) and not is_frozen_wrapper(x)
        ]
        values, inputs = [y for y in items if isinstance(y, Tensor)], [args[at] for at in self._positions]
        self._inputs, self._outputs = (
            [Meta.of(x) if _is_dense(x) else None for x in group] for group in (args, items)
        )
        self._is_tracked = tuple(
            Meta.of(y).is_differentiable and _among(y, context.non_differentiable) is None for y in values
        )
        results = self._record(recorder, values, inputs)
        for at, (value, new) in enumerate(zip(values, results, strict=True)):
            if _among(value, context.dirty_tensors) is not None:
                results[at] = value.copy_(new).view_as(value)
        remaining = iter(results)
        return _each_tensor(result, lambda _: next(remaining))

    def _record(self, recorder: Recorder, values: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        saved = list(self._context.to_save or ())
        for at, tensor in enumerate(saved):
            if (
                tensor is not None
                and _among(tensor, inputs) is None
                and (found := _among(tensor, values)) is not None
            ):
                self._saved_results[at] = found
        try:
            if recorder.thread.users_hooks():
                raise Foreign("tensors that hooks must save")
            slots = list(map(recorder.slot, values + inputs))
        except Foreign as why:
            recorder.note_slow(f"{self._kind.__name__} on {why.args[0]}")
            recorder.flush()
            with recorder.outside(recorder.autocast, keeps_modes=True):
                attached = self.attach(values, inputs)
            # `apply` is about to give its own history to whatever is returned.
            if not all(type(y) is Tensor and y.layout == torch.strided for y in attached):
                raise Error(
                    f"{recorder.origin()}: call {self._kind.__name__} outside the compiled function"
                ) from None
            return [y.view_as(y) for y in attached]
        results: list[Any] = recorder.add(
            Kind.CUSTOM, Custom(self._kind.__name__, self._is_tracked), slots, len(values)
        )
        call = recorder.pending.at
        recorder.pending.run.customs[call] = self
        if recorder.is_export:
            self._record_backward(recorder, call, values, inputs)
        self._context.to_save = [
            results[self._saved_results[at]] if at in self._saved_results else x for at, x in enumerate(saved)
        ]
        return results

    @torch.no_grad()
    def _record_backward(
        self, recorder: Recorder, call: Call, values: list[Tensor], inputs: list[Tensor]
    ) -> None:
        """Ahead of its use, as no Python will be there."""
        seeds = [
            torch.zeros_like(y) if is_tracked else None
            for y, is_tracked in zip(values, self._is_tracked, strict=True)
        ]
        start, found = recorder.pending.at.depth, zip(self.backward(recorder, seeds), inputs, strict=True)
        returned = [None if dx is None else recorder.slot(dx) for dx, x in found if x.requires_grad]
        calls = list(recorder.pending.at.back_to(start))[::-1]
        call.backward = list(map(recorder.slot, tensors_in(seeds))), calls, returned

    def backward(self, recorder: Recorder | None, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Takes a gradient for each tensor among the results, and gives one for each among the arguments."""
        kind, context, remaining = self._kind, self._context, iter(seeds)
        given = [meta and next(remaining) for meta in self._outputs]
        for at, meta in enumerate(self._outputs):
            if meta and given[at] is None and context.materialize_grads:
                given[at] = torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
        returned = (recorder.relay if recorder else self._rerun)(self.backward_function, context, *given)
        returned = list(returned) if isinstance(returned, tuple) else [returned]
        count = len(self._inputs)
        if len(returned) < count or any(dx is not None for dx in returned[count:]):
            raise RuntimeError(
                f"function {kind.__name__}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(returned)})"
            )
        return [
            _conformed(returned[at], self._inputs[at]) if context.needs_input_grad[at] else None
            for at in self._positions
        ]

    @property
    def backward_function(self) -> Any:
        kind = self._kind
        return _own(kind, "backward" if _own(kind, "vjp") is _own(Function, "vjp") else "vjp")

    def release(self) -> None:
        """A stand-in that stayed here would have to be computed and stored."""
        context = self._context
        held = [
            name
            for name, value in vars(context).items()
            if any(isinstance(x, StandIn) for x in tensors_in(value))
        ]
        for name in held:
            setattr(context, name, None if name == "to_save" else ())

    def attach(self, values: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Puts the function in PyTorch's graph. Its forward pass has run."""
        with torch.enable_grad():
            return _attached(self._kind.__name__).apply(self, list(values), *inputs)  # type: ignore[no-any-return]


@functools.cache
def _attached(name: str) -> Any:
    def forward(ctx: Any, application: _Application, values: list[Tensor], *inputs: Tensor) -> Any:
        context, results = application._context, [value.clone() for value in values]
        saved = application._saved_results
        ctx.application, ctx.is_spent = application, context.to_save is None
        ctx.save_for_backward(
            *(results[saved[at]] if at in saved else x for at, x in enumerate(context.to_save or ()))
        )
        ctx.mark_non_differentiable(
            *(y for y, is_tracked in zip(results, application._is_tracked, strict=True) if not is_tracked)
        )
        ctx.set_materialize_grads(False)
        # A result that held itself through the context would never be freed.
        context.to_save = None if saved else context.to_save
        return tuple(results)

    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        context = ctx.application._context
        if all(seed is None for seed in seeds):
            return (None,) * len(ctx.needs_input_grad)
        context.to_save = None if ctx.is_spent else ctx.saved_tensors
        try:
            return None, None, *ctx.application.backward(None, seeds)
        finally:
            context.to_save = None

    return type(name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _each_tensor(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(change(y) if isinstance(y, Tensor) else y for y in result)
    return change(result) if isinstance(result, Tensor) else result


def _conformed(gradient: Tensor | None, meta: Meta | None) -> Tensor | None:
    if gradient is None or meta is None or gradient.layout != torch.strided:
        return gradient
    return gradient.sum_to_size(meta.shape).to(meta.device, meta.dtype)
