"""A compiled function. Each call is skipped, or else recorded, and gives what eager PyTorch would."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from anfora.torch import _private
from anfora.torch._explain import Explanation, explanation
from anfora.torch._record.checkpoints import WRITING_CHECKPOINT
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._rehearsal import Rehearsal
from anfora.torch._run.cache import Cache
from anfora.torch._signals import Uninterrupted
from anfora.torch._skip.invocation import Invocation, record_call
from anfora.torch._skip.layers import call_module
from anfora.torch._skip.shortcut import MISSED
from anfora.torch._skip.skipper import Family, Skipper
from anfora.torch._state.observer import is_debugged
from anfora.torch._versions import can_record

# After this many calls in a row with a new tape that was not worth compiling, some calls are not recorded.
_NOVEL_CALLS, _MAX_REST = 4, 64


def _is_transformed() -> bool:
    """Whether something else is tracing or transforming the call, and so must see its operators."""
    return bool(
        _private.len_torch_dispatch_stack()
        or _private.peek_interpreter_stack()
        or forward_ad._current_level >= 0
        or _private.get_tracing_state()
    )


def _strictly(function: Callable[..., Any]) -> "Compiled":
    return Compiled(function, strict=True)


class Compiled:
    """What `compile` returns for a function."""

    # Whether a call that raises takes back what it had recorded. Eager code would have done that much.
    _is_atomic = False
    # Whether `_describe` must see each call that is not like the last.
    _describes_all = False

    def __init__(
        self, function: Callable[..., Any], module: nn.Module | None = None, strict: bool = False,
        memory_budget: int | None = None, disable: Iterable[str] = (), name: str = "",
    ) -> None:  # fmt: skip
        self.__wrapped__, self._is_eager = function, not can_record(_strictly, strict)
        name = name or ("" if module is not None else getattr(function, "__name__", "a function"))
        self._cache = Cache(module, strict, memory_budget, disable, name)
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
        if self._is_eager or is_dynamo_compiling() or active.recorder or _is_transformed():
            return self._inline(args, kwargs)
        with self._lock, Uninterrupted():
            self._cache.saves_nothing = bool(_private.saved_tensor_hooks(True))
            try:
                return self._call(args, kwargs)
            finally:
                self._cache.progress.stop()

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling() and (recorder := active.recorder):
            return recorder.relay(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache, skipper = self._cache, self._skipper
        may_repeat = cache.saves_nothing and torch.is_grad_enabled()
        if may_repeat and (cache.writes_state or is_debugged()):
            return self._leave_to_checkpoint(args, kwargs)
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
            return self._decline("a call whose operators or sizes keep changing", args, kwargs)
        family = skipper.note_miss(call) if call else None
        if (
            call
            and family
            and skipper.generalise(call, family)
            and (result := skipper.skip(call)) is not MISSED
        ):
            return result
        if why := self._why_declined(family):
            return self._decline(why, args, kwargs)
        recorder = Recorder(cache)
        recorder.call_module = call_module
        result, reached = MISSED, [self.__wrapped__, cache.module, args, kwargs]
        with recorder.checkpoints.unless_it_changes(reached) if may_repeat else contextlib.nullcontext():
            if call and family:
                result = skipper.observe(recorder, call, family, self._is_atomic)
            else:
                result = record_call(recorder, self.__wrapped__, args, kwargs, self._is_atomic)
        if may_repeat and cache.writes_state:
            return self._leave_to_checkpoint(args, kwargs)
        recorder.flush()
        self._novel_calls = self._novel_calls + 1 if cache.last_unpaid == cache.calls else 0
        # A call that is repeated for its masks, as `checkpoint` does, must not get PyTorch's the second time.
        if self._novel_calls >= _NOVEL_CALLS and (self._is_atomic or not cache.is_keyed):
            self._rest = min(2 ** (self._novel_calls - _NOVEL_CALLS), _MAX_REST)
        if cache.slow:
            cache.warn()
        return result

    def _leave_to_checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A `checkpoint` around the call repeats it only for tensors that PyTorch's operators have saved."""
        self._cache.progress.stop()
        if not is_debugged():
            self._cache.note_slow(self._cache.name, WRITING_CHECKPOINT)
            self._cache.warn()
        return self.__wrapped__(*args, **kwargs)

    def _why_declined(self, family: Family | None) -> str:
        """What would run in PyTorch, if a call that cannot be skipped is not to be recorded either."""
        return ""

    def _decline(self, what: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._cache.progress.stop()
        self._cache.declined[what] += 1
        return self.__wrapped__(*args, **kwargs)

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
                self._cache.progress.stop()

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
