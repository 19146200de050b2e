"""A compiled function. Each call is skipped, or else recorded, and gives what eager PyTorch would."""

import contextlib
import functools
import logging
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch._C._dynamo.guards import GlobalStateGuard
from torch.autograd import forward_ad

from anfora._native import Error
from anfora.torch._explain import Explanation, explanation
from anfora.torch._record import recording
from anfora.torch._record.arguments import Foreign
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._rehearsal import Rehearsal
from anfora.torch._run.cache import Cache
from anfora.torch._signals import Uninterrupted
from anfora.torch._skip.nested import unflatten
from anfora.torch._skip.observer import Observer
from anfora.torch._skip.shortcut import Shortcut, Unskippable
from anfora.torch._skip.skipper import MISSED, Call, Kind, Skipper
from anfora.torch._tape.meta import Meta, dense_strides
from anfora.torch._tape.sizes import Sizes

M = TypeVar("M", bound=nn.Module)
# After this many calls in a row with a new tape that was not worth compiling, some calls are not recorded.
_NOVEL_CALLS, _MAX_REST = 4, 64


_log = logging.getLogger("anfora")


def _unknown(recorder: Recorder, value: Any) -> str:
    name = (
        value.__qualname__
        if isinstance(value, type | types.BuiltinFunctionType)
        else f"a {type(value).__name__}"
    )
    return f"it can reach {name}, whose state is hidden, at {recorder.origin()}"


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

    def __init__(
        self, function: Callable[..., Any], module: nn.Module | None = None, strict: bool = False,
        memory_budget: int | None = None, disable: Iterable[str] = (),
    ) -> None:  # fmt: skip
        self.__wrapped__ = function
        self._cache = Cache(module, strict, memory_budget, disable)
        self._cache.rerun = self._rerun
        self._skipper, self._lock = Skipper(), threading.RLock()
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
        if torch.compiler.is_dynamo_compiling() or active.recorder or _is_transformed():
            return self._inline(args, kwargs)
        with self._lock, Uninterrupted():
            return self._call(args, kwargs)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (recorder := active.recorder):
            return recorder.relay(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache, skipper = self._cache, self._skipper
        cache.begin_call()
        call = Call(args, kwargs)
        if self._rehearsal:
            return self._rehearse(call, self._rehearsal)
        if (result := skipper.skip(call)) is not MISSED:
            return result
        if self._rest:
            self._rest -= 1
            return self.__wrapped__(*args, **kwargs)
        kind = skipper.note_miss(call)
        if kind and self._make_symbolic(call, kind) and (result := skipper.skip(call)) is not MISSED:
            return result
        result = self._replay(call, kind)
        self._novel_calls = self._novel_calls + 1 if cache.last_unpaid == cache.calls else 0
        # A call that is repeated for its masks, as `checkpoint` does, must not get PyTorch's the second time.
        if self._novel_calls >= _NOVEL_CALLS and (self._is_atomic or not cache.is_keyed):
            self._rest = min(2 ** (self._novel_calls - _NOVEL_CALLS), _MAX_REST)
        if cache.slow:
            cache.warn()
        return result

    def _record_call(self, recorder: Recorder, call: Call, args: Any, kwargs: Any) -> Any:
        """The search for the user's line ends at this frame."""
        observer = recorder.observer
        try:
            with recording(recorder), observer.watching() if observer else contextlib.nullcontext():
                if observer:
                    with torch._C.DisableTorchFunction():
                        observer.visit(self.__wrapped__, *call.flat.kept, *call.flat.classes)
                result = recorder.relay(self.__wrapped__, *args, **kwargs)
                if recorder.detached:
                    recorder.check_detached()
            if recorder.refusal:
                raise recorder.refusal
        except BaseException as why:
            if self._is_atomic or recorder.is_dry or recorder.refusal or not isinstance(why, Exception):
                recorder.abandon()
            else:
                with contextlib.suppress(Exception):
                    recorder.flush(in_pytorch=True)
            raise
        return result

    def _replay(self, call: Call, kind: Kind | None) -> Any:
        recorder, state = Recorder(self._cache), GlobalStateGuard() if kind else None

        def doubt(value: Any) -> None:
            if observer.is_on:
                observer.is_on, self._skipper.reason = False, _unknown(recorder, value)

        observer = recorder.observer = kind and Observer(doubt)
        result = self._record_call(recorder, call, call.args, call.kwargs)
        try:
            if kind and observer.is_on:
                self._add_shortcut(recorder, kind, call, call, result, state)
        except BaseException:
            recorder.abandon()
            raise
        recorder.observer = None
        recorder.flush()
        return result

    def _add_shortcut(
        self, recorder: Recorder, kind: Kind, call: Call, given: Call, result: Any, state: Any
    ) -> bool:
        observer = recorder.observer
        try:
            for holder, key, *_ in observer.changes:
                is_named = isinstance(key, str) and key in observer.places
                raise Unskippable(
                    f"it changes `{key}`, at {observer.places[key]}"
                    if is_named
                    else f"it changes a {type(holder).__name__}"
                )
            if not given.is_unchanged():
                raise Unskippable("it changes its arguments")
            kind.add(Shortcut(recorder, observer.snapshot, call.tensors, call.layouts, result, state))
        except Unskippable as why:
            _log.debug("%r cannot be skipped, as %s", self.__wrapped__, why)
            self._skipper.reason = str(why)
            return False
        self._skipper.reason = ""
        return True

    def _make_symbolic(self, call: Call, kind: Kind) -> bool:
        """Tries for a shortcut that serves other sizes too, by a dry run that leaves no trace."""
        if not (axes := kind.varying_axes(call)) or not self._cache.may_compile(0):
            return False

        def doubt(value: Any) -> None:
            raise Unrecordable(_unknown(recorder, value))

        recorder, state = Recorder(self._cache, is_dry=True, sizes=Sizes(axes)), GlobalStateGuard()
        recorder.observer, is_made = Observer(doubt), False
        devices = {x.device.index for x in call.tensors if x.is_cuda}
        with torch.random.fork_rng(devices), torch.set_grad_enabled(torch.is_grad_enabled()):
            try:
                given = stand_ins_for(recorder, call)
                is_made = self._add_shortcut(
                    recorder,
                    kind,
                    call,
                    given,
                    self._record_call(recorder, call, given.args, given.kwargs),
                    state,
                )
            except (Exception, Unrecordable):
                _log.debug("the sizes of %r cannot be symbolic", self.__wrapped__, exc_info=True)
            finally:
                recorder.observer.take_back()
                recorder.abandon()
        kind.symbolic_failures += not is_made
        return is_made

    def _rerun(self, function: Callable[..., Any], *args: Any) -> Any:
        """Under a recording, the function draws the masks that it drew in the forward pass."""
        if not self._cache.is_keyed:
            return function(*args)
        self._backward = self._backward or Compiled(lambda function, *args: function(*args))
        return self._backward(function, *args)

    @contextlib.contextmanager
    def _rehearsing(self, finishes: bool = True, is_eager: bool = False) -> Iterator[Rehearsal]:
        with self._lock, Uninterrupted(), Rehearsal(self._cache, finishes, is_eager) as self._rehearsal:
            try:
                yield self._rehearsal
            finally:
                self._rehearsal = None

    def _rehearse(self, call: Call, rehearsal: Rehearsal) -> Any:
        recorder = Recorder(self._cache)
        recorder.rehearsal, recorder.observer, recorder.is_eager = (
            rehearsal,
            rehearsal.observer,
            rehearsal.is_eager,
        )
        rehearsal.observer.visit(call.args, call.kwargs)
        result = self._record_call(recorder, call, call.args, call.kwargs)
        if rehearsal.finishes:
            recorder.flush()
            return result
        try:
            pending = recorder.pending
            rehearsal.note_flush(pending.runner(), pending.values({}), pending.run, saves=False)
        finally:
            del result
            rehearsal.observer.take_back()
            recorder.abandon()
        return None

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The optimised graph and the kernels of this call, and all that runs in PyTorch. It changes nothing."""
        with self._rehearsing(finishes=False) as rehearsal:
            self._call(args, kwargs)
        return explanation(self._cache, rehearsal.plans, self._skipper.reason)

    def peak_memory(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes that this call would need for its temporaries. It is compiled, and changes nothing."""
        with self._rehearsing(finishes=False) as rehearsal:
            self._call(args, kwargs)
        programs = [
            program
            for plan, *_ in rehearsal.plans
            for segment in plan.segments
            for program in segment.programs
        ]
        return max((program.native.peak_memory(()) for program in programs), default=0)


def stand_ins_for(recorder: Recorder, call: Call) -> Call:
    """The arguments of a dry run: contiguous, and with the recorder's symbols."""
    stand_ins = []
    for x in call.tensors:
        shape = tuple(recorder.sizes.symbolic(x.shape) if recorder.sizes else x.shape)
        meta = Meta(shape, dense_strides(shape, range(x.ndim)), x.dtype, x.device)
        try:
            stand_ins.append(recorder.new(recorder.pending.borrow(x, meta), meta))
        except Foreign as why:
            raise Error(f"{why.args[0]} cannot be an input here") from None
    recorder.pending.run.bindings = tuple(recorder.sizes.hints.values()) if recorder.sizes else ()
    arguments = unflatten(call.flat.outline, iter(stand_ins))
    return Call(*arguments) if call.kwargs else Call(arguments, {})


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
