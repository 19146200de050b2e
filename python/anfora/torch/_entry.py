"""`compile` and `explain`, for functions, modules and optimizers."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn
from torch.optim import Optimizer

from anfora._native import Error
from anfora.torch._compiled import Compiled
from anfora.torch._explain import Explanation
from anfora.torch._module import compile_module
from anfora.torch._record import patches
from anfora.torch._record.recorder import active

T = TypeVar("T", bound=nn.Module | Optimizer)


def explain(compiled: nn.Module | Compiled, /, *args: Any, **kwargs: Any) -> Explanation:
    """`Compiled.explain`, for a compiled module too."""
    own = compiled._compiled_call_impl if isinstance(compiled, nn.Module) else compiled
    if not isinstance(own, Compiled):
        raise Error(f"expected what `compile` has returned, but got a plain {type(compiled).__name__}")
    return own.explain(*args, **kwargs)


@overload
def compile(target: T, /, *, strict: bool = False) -> T: ...  # type: ignore[overload-overlap]
@overload
def compile(target: Callable[..., Any], /, *, strict: bool = False) -> Compiled: ...
@overload
def compile(*, strict: bool = False) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(target: Any = None, /, *, strict: bool = False) -> Any:
    """Compiles a function, which may hold a whole training step, or a module or an optimizer in place.

    A call does what it does in eager PyTorch, up to rounding and the choice of dropout's masks. What
    Anfora lacks runs in PyTorch, with one warning. With `strict=True` that is an error.
    """
    if target is None:
        return functools.partial(compile, strict=strict)
    if isinstance(target, nn.Module):
        compile_module(target, strict)
        return target
    if isinstance(target, Optimizer):
        _compile_optimizer(target, strict)
        return target
    if not callable(target) or isinstance(target, type):
        raise Error(f"`compile` takes a function, a torch.nn.Module or an optimizer, but is given {target!r}")
    owner = getattr(target, "__self__", None)
    compiled = Compiled(target, owner if isinstance(owner, nn.Module) else None, strict)
    return functools.update_wrapper(compiled, target, updated=())


def _compile_optimizer(optimizer: Optimizer, strict: bool) -> None:
    def of_class(*args: Any, **kwargs: Any) -> Any:
        """The class may be given another `step` later."""
        return type(optimizer).step(optimizer, *args, **kwargs)

    original = optimizer.step
    compiled = Compiled(
        vars(optimizer).get("step", of_class), strict=strict, name=f"{type(optimizer).__name__}.step"
    )
    compiled._cache.is_interleaved = True

    def step(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        closures = [x for x in (*args[:1], kwargs.get("closure")) if callable(x)]
        if active.recorder or not closures:
            return compiled(*args, **kwargs)

        def unrecorded() -> Any:
            return call_closure(closures[0])

        try:
            return (
                compiled(unrecorded, *args[1:], **kwargs)
                if args
                else compiled(**kwargs | {"closure": unrecorded})
            )
        finally:
            # The compiled step remembers its arguments, and must not keep a batch alive.
            closures.clear()

    # Schedulers and `GradScaler` look at the method, its marks and its signature.
    functools.update_wrapper(step, type(optimizer).step)
    vars(step).update({key: x for key, x in vars(original).items() if key != "__wrapped__"})
    optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]


def call_closure(closure: Callable[[], Any]) -> Any:
    """It holds a framework's whole step, which is not the optimizer's to compile."""
    if not (recorder := active.recorder):
        return closure()
    # A compiled module's guards must find PyTorch's functions as they are outside a step.
    patches.remove()
    try:
        return recorder.with_values(closure)
    finally:
        patches.apply()
