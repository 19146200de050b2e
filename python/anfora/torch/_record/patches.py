"""The few functions of PyTorch and Python that a recording must see, and no mode does.

They are replaced only while some thread records, and do as before on the others.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import FunctionMeta
from torch.optim import Optimizer
from torch.utils import checkpoint

from anfora.torch import _private
from anfora.torch._record import control, dlpack, functional, functions, update
from anfora.torch._record.algorithms import ALGORITHMS
from anfora.torch._record.checkpoints import WRITING_CHECKPOINT
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._state.observer import is_debugged
from anfora.torch._tape.rules import Refusal

_HOOK: Any = "anfora"
_lock = threading.Lock()
_recordings = 0
# What the targets held when the latest recording began, and what replaces it.
_originals: list[Any] = []
_replacements: list[Any] = []
_UNMARKED = contextlib.nullcontext()


@functools.lru_cache(maxsize=64)
def _intercepting(original: Any, handler: Callable[..., Any]) -> Any:
    """The same function each time, as guards may be on it."""

    def intercept(*args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        return handler(recorder, original, *args, **kwargs) if recorder else original(*args, **kwargs)

    intercept.__wrapped__ = original  # type: ignore[attr-defined]
    return intercept


def _after_flush(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Another thread could not record what it does with stand-ins."""
    recorder.flush()
    return original(*args, **kwargs)


@contextlib.contextmanager
def _in_pytorch(recorder: Recorder, original: Any) -> Iterator[Any]:
    recorder.note_slow("a transform from `torch.func`")
    recorder.flush()
    with recorder.outside(recorder.autocast), original() as level:
        yield level


def _dual_level(recorder: Recorder, original: Any) -> Any:
    recorder.note_slow("forward-mode differentiation, with all that follows it,")
    recorder.flush()
    recorder.is_eager = True
    return original()


def _vmap(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A flush under it would lose gradients, so only maps over indices, which make masks, are recorded."""
    if not any(
        isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        for x in _private.tree_leaves(args)
    ):
        return recorder.relay(original, *args, **kwargs)
    with _in_pytorch(recorder, contextlib.nullcontext):
        return original(*args, **kwargs)


def _call_module(recorder: Recorder, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return recorder.call_module(recorder, original, module, *args, **kwargs)


def _checkpoint(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Stands for the generator that `checkpoint` advances before and after its function."""
    context = inspect.signature(original).bind(*args, **kwargs).arguments.get("context_fn")
    is_direct = torch.is_grad_enabled() and not recorder.checkpoints.starts
    with recorder.checkpoint():
        if recorder.is_eager or is_direct or context not in (None, checkpoint.noop_context_fn):
            # No observer sees what the context does.
            recorder.is_whole = False
            yield from original(*args, **kwargs)
        else:
            yield


def _call_checkpoint(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The reentrant kind is a custom function, and is seen as one."""
    call = functools.partial(recorder.relay, original, *args, **kwargs)

    def in_pytorch() -> Any:
        if not is_debugged():
            recorder.note_slow(WRITING_CHECKPOINT)
        return recorder.with_values(lambda: original(*args, **kwargs))

    is_repeated = torch.is_grad_enabled() and kwargs.get("use_reentrant") is False
    return recorder.checkpoints.run([*args, *kwargs.values()], call, in_pytorch) if is_repeated else call()


def _register_buffer(
    recorder: Recorder, original: Any, module: Any, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Assigning to a buffer comes here too."""
    if (old := module._buffers.get(name)) is not None:
        recorder.checkpoints.before_write(old)
    return recorder.relay(original, module, name, *args, **kwargs)


def _as_subclass(recorder: Recorder, original: Any, tensor: Tensor, kind: type) -> Any:
    return recorder.with_values(lambda: original(tensor, kind))


def _load_extension(recorder: Recorder, original: Any, loader: Any, module: Any) -> None:
    original(loader, module)
    recorder.extensions.start(recorder)


def _compile(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.cond` and its kin start Dynamo, which would trace the recording itself."""
    compiled = original(*args, **kwargs)
    if not kwargs.get("fullgraph") or not inspect.isfunction(compiled) or not args:
        return compiled

    def call(*args: Any, **kwargs: Any) -> Any:
        if current := active.recorder:
            return current.help(compiled, args, kwargs, Refusal("a higher-order operator"))
        return compiled(*args, **kwargs)

    return call


@functools.lru_cache(maxsize=4)
def _without_optimizers_ranges(original: Any) -> type:
    """A range of the profiler's costs as much as several operators, and each optimizer's step has one."""

    def new(kind: Any, name: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_of_step = active.recorder and isinstance(name, str) and name.startswith("Optimizer.step#")
        return _UNMARKED if is_of_step and not _private.profiler_enabled() else object.__new__(kind)

    return type(original.__name__, (original,), {"__new__": new, "__module__": original.__module__})


def _cell_of_step(kind: Any) -> Any:
    """Where the innermost decorator keeps the function. Hooks, schedulers and wrappers all lead there."""
    step = inspect.unwrap(kind.step)
    wrapper = inspect.unwrap(kind.step, stop=lambda function: vars(function)["__wrapped__"] is step)
    return next(cell for cell in wrapper.__closure__ if cell.cell_contents is step)


@functools.cache
def _targets() -> tuple[Any, ...]:
    """Their owners, their names, and what makes each one's replacement from it."""
    handled: list[Any] = [
        *(
            (_cell_of_step(kind), "cell_contents", functools.partial(update.step, kind, algorithm))
            for kind, algorithm in ALGORITHMS.items()
        ),
        (Optimizer, "zero_grad", update.zero_grad),
        (threading.Thread, "start", _after_flush),
        (ThreadPoolExecutor, "submit", _after_flush),
        (_private.eager_transforms, "grad_and_value_impl", functional.grad_and_value),
        (_private.eager_transforms, "grad_increment_nesting", _in_pytorch),
        (_private.eager_transforms, "jvp_increment_nesting", _in_pytorch),
        (forward_ad, "enter_dual_level", _dual_level),
        (_private.functorch_apis, "vmap_impl", _vmap),
        (torch.nn.Module, "_call_impl", _call_module),
        (checkpoint, _private.CHECKPOINT_GENERATOR, _checkpoint),
        (*_private.checkpoint_body(), _call_checkpoint),
        (torch.nn.Module, "register_buffer", _register_buffer),
        (Tensor, "as_subclass", _as_subclass),
        (torch, "compile", _compile),
        (ExtensionFileLoader, "exec_module", _load_extension),
    ]
    if hasattr(torch._C, "_cuda_jiterator_compile_and_launch_kernel"):
        handled.append((torch._C, "_cuda_jiterator_compile_and_launch_kernel", dlpack.on_memory))
    if hasattr(_private.higher_order_utils, "_hop_compile_and_call"):
        handled.append((_private.higher_order_utils, "_hop_compile_and_call", control.higher_order))
    targets = [(owner, name, functools.partial(_intercepting, handler=it)) for owner, name, it in handled]
    return tuple(zip(*targets, (profiler, "record_function", _without_optimizers_ranges), strict=True))


def unpatched(function: Any) -> Any:
    return function.__wrapped__ if function in _replacements else function


def _install(values: list[Any]) -> None:
    owners, names, _ = _targets()
    list(map(setattr, owners, names, values))


def apply() -> None:
    global _recordings
    with _lock:
        _recordings += 1
        if _recordings == 1:
            owners, names, makers = _targets()
            found = list(map(getattr, owners, names))
            if not (_originals and all(map(is_, found, _originals))):
                _originals[:], _replacements[:] = (
                    found,
                    [make(x) for make, x in zip(makers, found, strict=True)],
                )
            _install(_replacements)
            dlpack.patch()
            FunctionMeta.__getattribute__ = functions.lookup  # type: ignore[method-assign]
            _private.global_optimizer_pre_hooks[_HOOK] = update.keep_state


def remove() -> None:
    global _recordings
    with _lock:
        _recordings -= 1
        if not _recordings:
            del FunctionMeta.__getattribute__, _private.global_optimizer_pre_hooks[_HOOK]
            _install(_originals)
            dlpack.restore()
