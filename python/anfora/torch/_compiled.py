"""A compiled function. Each call is skipped, or else recorded, and gives what eager PyTorch would."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from anfora._native import Error
from anfora.torch._explain import Explanation, explanation
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._rehearsal import Rehearsal
from anfora.torch._run.cache import Cache
from anfora.torch._signals import Uninterrupted
from anfora.torch._skip.invocation import Invocation, record_call
from anfora.torch._skip.layers import call_module
from anfora.torch._skip.shortcut import MISSED
from anfora.torch._skip.skipper import Skipper

M = TypeVar("M", bound=nn.Module)
# After this many calls in a row with a new tape that was not worth compiling, some calls are not recorded.
_NOVEL_CALLS, _MAX_REST = 4, 64


def _is_transformed() -> bool:
    """Whether something else is tracing or transforming the call, and so must see its operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
    )


class Compiled:
    """What `compile` returns for a function."""

    # Whether a call that raises takes back what it had recorded. Eager code would have done that much.
    _is_atomic = False
    # Whether `_describe` must see each call that is not like the last.
    _describes_all = False

    def __init__(
        self, function: Callable[..., Any], module: nn.Module | None = None, strict: bool = False,
        memory_budget: int | None = None, disable: Iterable[str] = (),
    ) -> None:  # fmt: skip
        self.__wrapped__ = function
        self._cache = Cache(module, strict, memory_budget, disable)
        self._cache.rerun = self._rerun
        self._skipper, self._lock = Skipper(function, self._cache), threading.RLock()
        self._rehearsal: Rehearsal | None = None
        self._backward: Compiled | None = None
        self._novel_calls = self._rest = 0

    @property
    def captures(self) -> int:
        """How many calls have had to compile something."""
        return self._cache.captures

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or active.recorder or _is_transformed():
            return self._inline(args, kwargs)
        with self._lock, Uninterrupted():
            return self._call(args, kwargs)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling() and (recorder := active.recorder):
            return recorder.relay(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache, skipper = self._cache, self._skipper
        if skipper.repeat and (result := skipper.repeat.run(args, kwargs)) is not MISSED:
            return result
        skipper.end_repeat()
        cache.begin_call()
        if self._rehearsal:
            return self._rehearsal.make(self._describe(args, kwargs), self.__wrapped__)
        call = self._describe(args, kwargs) if self._describes_all or not skipper.rests() else None
        if call and (result := skipper.skip(call)) is not MISSED:
            return result
        if self._rest:
            self._rest -= 1
            return self.__wrapped__(*args, **kwargs)
        family = skipper.note_miss(call) if call else None
        if (
            call
            and family
            and skipper.generalise(call, family)
            and (result := skipper.skip(call)) is not MISSED
        ):
            return result
        recorder = Recorder(cache)
        recorder.call_module = call_module
        if call and family:
            result = skipper.observe(recorder, call, family, self._is_atomic)
        else:
            result = record_call(recorder, self.__wrapped__, args, kwargs, self._is_atomic)
        recorder.flush()
        self._novel_calls = self._novel_calls + 1 if cache.last_unpaid == cache.calls else 0
        # A call that is repeated for its masks, as `checkpoint` does, must not get PyTorch's the second time.
        if self._novel_calls >= _NOVEL_CALLS and (self._is_atomic or not cache.is_keyed):
            self._rest = min(2 ** (self._novel_calls - _NOVEL_CALLS), _MAX_REST)
        if cache.slow:
            cache.warn()
        return result

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return Invocation(args, kwargs)

    def _rerun(self, function: Callable[..., Any], *args: Any) -> Any:
        """Under a recording, the function draws the masks that it drew in the forward pass."""
        if not self._cache.is_keyed:
            return function(*args)
        self._backward = self._backward or Compiled(lambda function, *args: function(*args))
        return self._backward(function, *args)

    @contextlib.contextmanager
    def _rehearsing(self, finishes: bool = True, is_eager: bool = False) -> Iterator[Rehearsal]:
        with self._lock, Uninterrupted(), Rehearsal(self._cache, finishes, is_eager) as self._rehearsal:
            self._skipper.end_repeat()
            try:
                yield self._rehearsal
            finally:
                self._rehearsal = None

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """All that runs in PyTorch, and this call's optimised graph and kernels. It changes nothing."""
        with self._rehearsing(finishes=False) as rehearsal:
            self._call(args, kwargs)
        return explanation(self._cache, rehearsal.plans, self._skipper.reason)

    def peak_memory(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes that this call would need for its temporaries. It is compiled, and changes nothing."""
        with self._rehearsing(finishes=False) as rehearsal:
            self._call(args, kwargs)
        segments = [segment for plan, *_ in rehearsal.plans for segment in plan.segments]
        return max((x.native.peak_memory(()) for segment in segments for x in segment.programs), default=0)


def explain(compiled: nn.Module | Compiled, /, *args: Any, **kwargs: Any) -> Explanation:
    """`Compiled.explain`, for a compiled module too."""
    own = compiled._compiled_call_impl if isinstance(compiled, nn.Module) else compiled
    if not isinstance(own, Compiled):
        raise Error(f"expected what `compile` has returned, but got a plain {type(compiled).__name__}")
    return own.explain(*args, **kwargs)


@overload
def compile(target: M, /, *, strict: bool = False) -> M: ...  # type: ignore[overload-overlap]
@overload
def compile(target: Callable[..., Any], /, *, strict: bool = False) -> Compiled: ...
@overload
def compile(*, strict: bool = False) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(target: Any = None, /, *, strict: bool = False) -> Any:
    """Compiles a function, which may hold a whole training step, or a module in place.

    A call does what it does in eager PyTorch, up to rounding and the choice of dropout's masks. What
    Anfora lacks runs in PyTorch, with one warning. With `strict=True` that is an error.
    """
    if target is None:
        return functools.partial(compile, strict=strict)
    if isinstance(target, nn.Module):
        target._compiled_call_impl = Compiled(target._call_impl, target, strict)
        return target
    if not callable(target) or isinstance(target, type):
        raise Error(f"`compile` takes a function or a torch.nn.Module, but is given {target!r}")
    owner = getattr(target, "__self__", None)
    compiled = Compiled(target, owner if isinstance(owner, nn.Module) else None, strict)
    return functools.update_wrapper(compiled, target, updated=())
