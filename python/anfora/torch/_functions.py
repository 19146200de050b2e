"""Records custom autograd functions, each with its own backward pass.

`Function.apply` is often bound at import time, so it is `forward` that gets replaced.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from anfora.torch._autograd import Autograd


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()
    to_save: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


@contextlib.contextmanager
def recording_custom_functions(autograd: Autograd) -> Iterator[None]:
    thread = threading.get_ident()
    with contextlib.ExitStack() as patches:

        def patch(kind: Any) -> None:
            forward = getattr(kind.forward, "unrecorded", kind.forward)
            takes_context = kind.setup_context is Function.setup_context

            @functools.wraps(forward)
            def recorded(*args: Any, **kwargs: Any) -> Any:
                is_applied = not takes_context or (args and isinstance(args[0], BackwardCFunction))
                if threading.get_ident() != thread or not is_applied:
                    return forward(*args, **kwargs)
                with torch.set_grad_enabled(autograd.grad_enabled):
                    result = _apply(autograd, kind, forward, takes_context, args[takes_context:], kwargs)
                    enabled = torch.is_grad_enabled()
                autograd.grad_enabled = enabled
                return result

            recorded.unrecorded = forward  # type: ignore[attr-defined]
            patches.callback(_restore, kind, vars(kind).get("forward"))
            kind.forward = staticmethod(recorded)

        for kind in set(_subclasses(Function)):
            patch(kind)
        patches.enter_context(mock.patch.object(Function, "__init_subclass__", classmethod(patch)))
        yield


def _subclasses(kind: Any) -> list[type]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def _restore(kind: Any, forward: Any) -> None:
    if forward is None:
        del kind.forward
    else:
        kind.forward = forward


def _apply(
    autograd: Autograd,
    kind: Any,
    forward: Callable[..., Any],
    takes_context: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    recorder, tape = autograd.recorder, autograd.tape
    if kwargs:
        bound = inspect.signature(forward).bind(*[None] * takes_context, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[takes_context:]
    context = _Context()
    context.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    is_tracked = torch.is_grad_enabled() and any(context.needs_input_grad)
    if kind is CheckpointFunction:
        with torch.set_grad_enabled(is_tracked):
            return args[0](*args[2:])
    with torch.no_grad():
        result = forward(context, *args) if takes_context else forward(*args)
        if not takes_context:
            kind.setup_context(context, args, result)
    # In PyTorch 2.11, checkpointing keeps its inputs with a function whose backward pass raises.
    if not is_tracked or kind.__module__ == CheckpointFunction.__module__:
        return result

    items = list(result) if isinstance(result, tuple) else [result]
    tracked = [
        at
        for at, item in enumerate(items)
        if isinstance(item, Tensor)
        and item.is_floating_point()
        and not _among(item, context.non_differentiable)
    ]
    inputs = [x for x, needed in zip(args, context.needs_input_grad, strict=True) if needed]
    values = [items[at] for at in tracked]
    backward = _record_backward(autograd, kind, context, items, tracked)
    results = [recorder.blank(value.shape, value) for value in values]
    numbers = list(map(recorder.number, results))
    recorder.record(kind.__name__, [("values", values), ("inputs", inputs)], numbers, backward=backward)
    recorder.varying.update(numbers)
    for at, value, new, number in zip(tracked, values, results, numbers, strict=True):
        tape.track(number, map(recorder.number, inputs))
        # The backward pass sees a saved result as it was before it had a gradient.
        if _among(value, context.to_save):
            autograd.once_differentiable[number] = f"{kind.__name__}, which saves its result,"
        items[at] = value.copy_(new) if _among(value, context.dirty_tensors) else new
    return tuple(items) if isinstance(result, tuple) else items[0]


def _among(tensor: Tensor, others: tuple[Tensor, ...]) -> bool:
    return any(tensor is other for other in others)


def _record_backward(
    autograd: Autograd, kind: Any, context: _Context, items: list[Any], tracked: list[int]
) -> dict[str, Any]:
    recorder, tape = autograd.recorder, autograd.tape
    outer, tape.calls = tape.calls, []
    try:
        gradients = [torch.zeros_like(item) if isinstance(item, Tensor) else None for item in items]
        numbers = []
        for at in tracked:
            gradients[at] = gradient = recorder.blank(items[at].shape, items[at])
            numbers.append(recorder.number(gradient))
            tape.track(numbers[-1])
        backward = kind.backward if kind.vjp is Function.vjp else kind.vjp
        returned = backward(context, *gradients)
        returned = returned if isinstance(returned, tuple | list) else (returned,)
        if len(returned) < len(context.needs_input_grad):
            recorder.refuse(f"{kind.__name__}.backward returns too few gradients")
        wanted = [dx for dx, needed in zip(returned, context.needs_input_grad, strict=False) if needed]
        results = [None if dx is None else recorder.number(dx) for dx in wanted]
        return {"gradients": numbers, "calls": tape.calls, "results": results}
    finally:
        tape.calls = outer
