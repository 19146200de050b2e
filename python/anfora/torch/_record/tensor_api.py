"""The parts of a tensor's interface that reach no operator: autograd's state, and raw memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anfora.torch import _private
from anfora.torch._record import backward, direct
from anfora.torch._record.arguments import is_frozen_wrapper
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import NEED_VALUES, StandIn, real
from anfora.torch._record.threads import autocast_devices
from anfora.torch._run.unread import Unread, read
from anfora.torch._state.observer import relays
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.operators import DATA
from anfora.torch._tape.rules import Refusal
from anfora.torch._tape.sizes import Size

_tensor: Any = Tensor
# A longer tape is run in parts.
_MAX_CALLS = 50_000
_ORDINARY = {Tensor, torch.nn.Parameter, StandIn}
# These cannot write to a tensor's memory, or let other code do so.
_ONLY_LOOK = (
    "tolist", "data_ptr", "storage_offset", "is_shared", "is_set_to", "_is_view", "register_hook",
    "register_post_accumulate_grad_hook", "__repr__", "__format__", "__deepcopy__",
)  # fmt: skip


class TensorApi(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @relays
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _private.set_grad_enabled:
            return func(*args)
        recorder = self._recorder
        if recorder.detached:
            recorder.check_detached()
        if recorder.pending.at.depth > _MAX_CALLS and not (recorder.is_dry or recorder.passes):
            recorder.flush()
        recorder.autocast = autocast_devices() if _private.is_any_autocast_enabled() else ()
        if watcher := _watcher_of_operators(recorder):
            recorder.note_slow(f"what is under {watcher}")
            recorder.flush()
            with recorder.outside(recorder.autocast, keeps_modes=True):
                return func(*args, **kwargs or {})
        if handler := _HANDLERS.get(func):
            with recorder.lock:
                return handler(recorder, *args, **kwargs or {})
        if _private.HigherOrderOperator in type(func).__mro__ and func.name() != "autograd_function_apply":
            return recorder.help(func, args, kwargs or {}, Refusal(f"`{func.name()}`"))
        for kind in () if _ORDINARY.issuperset(types) or func.__name__ == "__get__" else types:
            if (
                kind not in _ORDINARY
                and kind.__torch_function__ is not _private.no_torch_function
                # A method names its tensor's class even where that has just passed the call on.
                and _private.is_torch_function_enabled()
            ):
                return _on_subclass(recorder, kind, func, types, args, kwargs or {})
        if kwargs and kwargs.get("requires_grad") is True:
            return recorder.set_requires_grad(func(*args, **{**kwargs, "requires_grad": False}))
        # A function mode around the call must see each function.
        if recorder.autocast or recorder.observer or recorder.is_eager or _private.len_torch_function_stack():
            result = func(*args, **kwargs or {})
        else:
            result = direct.call(recorder, func, args, kwargs or {})
        return result._value if type(result) is StandIn and result._value is not None else result


def _watcher_of_operators(recorder: Recorder) -> str:
    """Names what must see each operator run, if anything must."""
    if _private.len_torch_dispatch_stack() > 1:
        return "a dispatch mode"
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    return "hooks on saved tensors" if recorder.thread.users_hooks() else ""


def _on_subclass(
    recorder: Recorder, kind: Any, func: Any, types: Any, args: Sequence[Any], kwargs: Any
) -> Any:
    """What a frozen wrapper does with the tensors inside it is recorded like any other code."""
    if kind is Unread:
        with recorder.outside():
            args, kwargs = _private.tree_map_only(Unread, read, (args, kwargs))
        return recorder.relay(func, *args, **kwargs)
    with _private.DisableTorchFunction():
        others = [x for x in tensors_in([args, list(kwargs.values())]) if type(x) not in _ORDINARY]
        is_open = all(type(x) is kind and is_frozen_wrapper(x) for x in others)
    if (
        is_open
        and (result := recorder.relay(kind.__torch_function__, func, types, args, kwargs))
        is not NotImplemented
    ):
        return result
    return recorder.help(func, args, kwargs, Refusal(f"{func.__name__} on a {kind.__name__}"))


def _looking(function: Any) -> Callable[..., Any]:
    def look(recorder: Recorder, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_dry or isinstance(tensor, StandIn) or _is_written(recorder, tensor):
            recorder.flush()
        recorder.is_whole = False
        with recorder.outside():
            return function(real(tensor), *args, **kwargs)

    return look


def _touching(function: Any) -> Callable[..., Any]:
    def touch(recorder: Recorder, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        recorder.checkpoints.before_write(tensor)
        recorder.note_change(tensor, of_values=True)
        result = recorder.with_values(lambda: function(real(tensor), *args, **kwargs))
        recorder.pending.numpy_views.note(result)
        return result

    return touch


def _is_written(recorder: Recorder, tensor: Tensor) -> bool:
    return _private.has_storage(tensor) and bool(recorder.pending.writers_of(tensor))


def _standing(name: str) -> Callable[..., Any]:
    """A real tensor gains a history when the tape writes to it what has one."""

    def get(recorder: Recorder, tensor: Tensor) -> Any:
        slot = recorder.pending.slots.get(id(tensor))
        if slot is not None and not tensor.requires_grad and recorder.standing(slot)[0]:
            return True if name == "requires_grad" else recorder.with_values(lambda: getattr(tensor, name))
        return getattr(tensor, name)

    return get


def _data(recorder: Recorder, tensor: Tensor) -> Any:
    result = Refusal("") if recorder.is_eager else recorder.operate(DATA, [tensor], {})
    return recorder.with_values(lambda: real(tensor).data) if type(result) is Refusal else result


def _set_data(recorder: Recorder, tensor: Tensor, value: Tensor) -> None:
    recorder.checkpoints.before_write(tensor)
    recorder.note_change(tensor)
    recorder.with_values(lambda: setattr(real(tensor), "data", real(value)))


def _from_data(function: Any, position: int) -> Callable[..., Any]:
    """It reads the tensors in a list with no operator."""

    @relays
    def make(recorder: Recorder, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
        data = args[position] if position < len(args) else kwargs.get("data")
        if isinstance(data, list | tuple) and tensors_in(data):
            recorder.flush()
        result = function(*args, **kwargs)
        return recorder.set_requires_grad(result) if requires_grad else result

    return make


def _pad_packed(recorder: Recorder, rows: Tensor, counts: Tensor, first: bool, fill: Any, length: Any) -> Any:
    """PyTorch takes the length as a number, which would fix it. By default it is that of the batch sizes."""
    is_usual = isinstance(length, torch.SymInt) and Size(length) == Size.frozen(counts.shape[0])
    return _private.pad_packed_sequence(rows, counts, first, fill, -1 if is_usual else length)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(Tensor, name): (_looking if name in _ONLY_LOOK else _touching)(getattr(Tensor, name))
        for name in NEED_VALUES
    },
    **{
        getattr(Tensor, name).__get__: _looking(getattr(Tensor, name).__get__)
        for name in ("_version", "_base")
    },
    **{getattr(Tensor, name).__get__: _standing(name) for name in ("requires_grad", "is_leaf", "grad_fn")},
    **{make: _from_data(make, 0) for make in (torch.tensor, torch.as_tensor)},
    Tensor.new_tensor: _from_data(Tensor.new_tensor, 1),
    _tensor.requires_grad.__set__: Recorder.set_requires_grad,
    Tensor.requires_grad_: Recorder.set_requires_grad,
    _tensor.grad.__get__: Recorder.grad_of,
    _tensor.grad.__set__: Recorder.set_grad,
    _tensor.grad.__delete__: lambda recorder, tensor: recorder.set_grad(tensor, None),
    _tensor.data.__get__: _data,
    _tensor.data.__set__: _set_data,
    _private.pad_packed_sequence: _pad_packed,
    Tensor.backward: backward.of_tensor,
    torch.autograd.backward: backward.backward,
    torch.autograd.grad: backward.grad,
}
