"""The arguments of one call of a compiled function, and its recording."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record import Recording
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.recorder import Recorder
from anfora.torch._skip.nested import Flattened, unflatten
from anfora.torch._tape.meta import Meta, dense_strides

_PLAIN = Tensor, nn.Parameter
_UNWATCHED = contextlib.nullcontext()


def function_modes() -> tuple[Any, ...]:
    """All that tells apart the modes under which Python can be skipped: those of `with torch.device`."""
    if not (count := _private.len_torch_function_stack()):
        return ()
    modes = map(_private.get_function_stack_at, range(count))
    return tuple((type(mode), str(getattr(mode, "device", ""))) for mode in modes)


class Invocation:
    """Its `kind` is all that Python could tell of it but its tensors' values and layouts, or else None."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.flat = args, kwargs, Flattened((args, kwargs))
        self.tensors = tensors = self.flat.tensors
        self.kind: Hashable = None
        self.layouts: Any = None
        kind: list[Any] = [self.flat.outline, function_modes()]
        layouts = []
        for x in tensors:
            if type(x) not in _PLAIN or x.__dict__ or x.layout is not torch.strided or x.is_nested:
                return
            kind += type(x), x.dtype, x.device, x.ndim, x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg()
            layouts.append((x.shape, None if x.is_contiguous() else x.stride()))
        if len(tensors) < 2 or len(set(map(id, tensors))) == len(tensors):
            self.kind, self.layouts = (*kind, torch.is_inference_mode_enabled()), tuple(layouts)

    def is_unchanged(self) -> bool:
        now = Flattened((self.args, self.kwargs))
        is_same = now.outline == self.flat.outline and [*map(id, now.tensors)] == [*map(id, self.tensors)]
        return is_same and all(vars(x).keys() <= {"_slot", "_owner"} for x in self.tensors)

    def with_stand_ins(self, recorder: Recorder) -> "Invocation":
        """For a dry run. They are contiguous, and have the recorder's symbols."""
        stand_ins, sizes = [], recorder.sizes
        for x in self.tensors:
            shape = tuple(sizes.symbolic(x.shape) if sizes else x.shape)
            meta = Meta(shape, dense_strides(shape, range(x.ndim)), x.dtype, x.device)
            try:
                stand_ins.append(recorder.new(recorder.pending.borrow(x, meta), meta))
            except Foreign as why:
                raise Error(f"{why.args[0]} cannot be an input here") from None
        recorder.pending.run.bindings = tuple(sizes.hints.values()) if sizes else ()
        return Invocation(*unflatten(self.flat.outline, iter(stand_ins)))


def record_call(
    recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any, is_atomic: bool = True
) -> Any:
    """Leaves the last flush to the caller. The search for the user's line ends at this frame.

    If the function raises, what it has recorded is dropped if it `is_atomic`, and else run.
    """
    observer, views = recorder.observer, recorder.pending.numpy_views
    views.roots = function, args, kwargs, recorder.cache.module
    try:
        with Recording(recorder), observer.watching() if observer else _UNWATCHED:
            recorder.extensions.start(recorder)
            if observer:
                with _private.DisableTorchFunction():
                    flat = Flattened((args, kwargs))
                    observer.visit(function, *flat.kept, *flat.classes)
            result = recorder.relay(function, *args, **kwargs)
            recorder.check_detached()
        if recorder.refusal:
            raise recorder.refusal
    except BaseException as why:
        if is_atomic or recorder.refusal or not isinstance(why, Exception):
            recorder.abandon()
        else:
            with contextlib.suppress(Exception):
                recorder.flush(in_pytorch=True)
        raise
    finally:
        views.roots = ()
    return result
