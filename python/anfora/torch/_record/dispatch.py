"""Decides what becomes of each operator that the Python code calls."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record import autocast, masks, values
from anfora.torch._record.draws import draw, draws_masks
from anfora.torch._record.foreach import for_each
from anfora.torch._record.learn import IN_PARTS
from anfora.torch._record.origin import may_be_caught
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.decompositions import DECOMPOSITIONS
from anfora.torch._tape.operators import Aten, Lifts, aten, operator_of
from anfora.torch._tape.rules import Refusal

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[["Dispatch", Aten, Args, Kwargs], Any]

# Code that tries these goes on in another way if they fail.
_TRIED = ("linalg_cholesky", "cholesky", "linalg_inv", "inverse", "linalg_solve")
_VIEWS_IN_PLACE = ("t_", "squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "detach_")
_SELECT, _SLICE = [None, None, Lifts.ANY], [None, None, Lifts.ANY, Lifts.ANY, None]
# By the `id` of the overload, whose own hash is slow.
_routes: dict[int, tuple[Aten, Handler]] = {}


class Dispatch(_private.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._decomposing: list[Aten] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo leaves alone all that runs under a mode, so the costly wrapper is not needed."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        operator, handler = _routes.get(id(func)) or _routes.setdefault(id(func), _route(operator_of(func)))
        recorder = self._recorder
        with recorder.lock, _private.DisableTorchFunction():
            if not recorder.is_eager or handler is Dispatch._mark:
                return handler(self, operator, args, kwargs or {})
            if not draws_masks(operator):
                if recorder.checkpoints.starts:
                    # Batch norm's schema does not say what it writes, but its rule does.
                    with recorder.pending.side_branch():
                        recorder.operate(operator, args, kwargs or {})
                return recorder.help(func, args, kwargs or {}, Refusal(""))
            result = self._record(operator, args, kwargs or {})
            recorder.flush()
            return result

    @contextlib.contextmanager
    def _again(self) -> Iterator[None]:
        """Records the operators that a handler calls."""
        _private.push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _private.pop_torch_dispatch_stack(None)

    def _or_help(self, result: Any, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        if result is NotImplemented:
            return self._recorder.help(operator.overload, args, kwargs, Refusal(str(operator)))
        return result

    def _record(self, operator: Aten, args: Args, kwargs: Kwargs, lifts: Any = None) -> Any:
        recorder = self._recorder
        if (devices := recorder.autocast) and operator.is_composite and operator.overload.namespace == "aten":
            waiting = [device for device in devices if not autocast.has_acted(operator.name, device)]
            if len(waiting) < len(devices):
                recorder.autocast = waiting
                try:
                    return self._record(operator, args, kwargs, lifts)
                finally:
                    recorder.autocast = devices
        if devices and operator.is_composite and not operator.is_supported:
            # Autocast acts on its parts.
            with self._again(), _private.RestorePythonTLSSnapshot(), _private.DisableTorchFunction():
                return operator.overload.decompose(*args, **kwargs)
        for device in recorder.autocast:
            if types := autocast.types_for(operator, args, device):
                with self._again():
                    args = [autocast.cast(x, dtype, device) for x, dtype in zip(args, types, strict=True)]
        refusal = result = recorder.operate(operator, args, kwargs, lifts)
        if type(result) is not Refusal:
            return result
        result = NotImplemented
        has_parts = refusal.reads_values and (operator.is_composite or operator.overload in DECOMPOSITIONS)
        with self._again():
            if refusal is not IN_PARTS:
                result = masks.select(recorder, operator, args, kwargs)
            if (
                result is NotImplemented
                and (refusal is IN_PARTS or has_parts)
                and operator not in self._decomposing
            ):
                result = self._in_parts(operator, args, kwargs, refusal is IN_PARTS)
        if result is not NotImplemented:
            return result
        if refusal is not IN_PARTS:
            return recorder.help(operator.overload, args, kwargs, refusal)
        recorder.parts_changes = False
        try:
            return self._record(operator, args, kwargs, lifts)
        finally:
            recorder.parts_changes = True

    def _in_parts(self, operator: Aten, args: Args, kwargs: Kwargs, has_changed: bool) -> Any:
        recorder, was_in_parts = self._recorder, self._recorder.is_in_parts
        self._decomposing.append(operator)
        recorder.is_in_parts |= has_changed
        try:
            return operator.decompose(*args, **kwargs)
        except RuntimeError as why:
            # C++ has gone straight to a stand-in's memory.
            if "data is not allocated" not in str(why) and "data pointer" not in str(why):
                raise
            return NotImplemented
        finally:
            recorder.is_in_parts = was_in_parts
            self._decomposing.pop()

    def _read(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        if args[0].numel() != 1:
            return self._recorder.help(operator.overload, args, kwargs, Refusal("", is_suspect=True))
        value = values.read(self._recorder, args[0])
        return bool(value) if operator.base_name == "is_nonzero" else value

    def _equal(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        with self._again():
            return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())

    def _check(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """`torch.distributions` raises unless this holds, so the program can check it when it runs."""
        with self._again():
            holds = args[0].all()
            if may_be_caught():
                return holds
            _private.assert_async(holds, "the arguments are valid")
        if isinstance(holds, StandIn):
            self._recorder.pending.truths.add(holds._slot)
        return holds

    def _try(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """A program would fail only at the flush, too late for the handler."""
        if may_be_caught() and not self._recorder.is_export:
            return self._recorder.help(operator.overload, args, kwargs, Refusal(f"{operator} inside `try`"))
        return self._record(operator, args, kwargs)

    def _recur(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """Only autocast may mix the types of a recurrent layer. Otherwise PyTorch has the error."""
        types = {x.dtype for x in tensors_in(args) if x.is_floating_point()}
        if len(types) > 1 and not self._recorder.autocast:
            return self._or_help(NotImplemented, operator, args, kwargs)
        return self._record(operator, args, kwargs)

    def _lift(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """A new tensor from Python's data. Only a copy may be written, unless NumPy shares it."""
        tensor = self._recorder.constants[id(args[0])] = args[0]
        if (
            isinstance(tensor, StandIn)
            or tensor.layout != torch.strided
            or not tensor.untyped_storage().resizable()
        ):
            return tensor
        copy = self._recorder.operate(operator_of(aten.clone.default), [tensor], {})
        return tensor if type(copy) is Refusal else copy

    def _detach(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        result = self._record(operator, args, kwargs)
        self._recorder.detached = weakref.ref(result)
        return result

    def _select(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """Its position may be a counter."""
        x, axis, index = args
        size = x.shape[axis] if -x.ndim <= axis < x.ndim else 0
        if type(index) is int and type(size) is int and -size <= index < size:
            return self._record(operator, (x, axis, index % size), kwargs, _SELECT)
        return self._record(operator, args, kwargs)

    def _slice(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        filled: list[Any] = [*args, *(0, None, None, 1)[len(args) - 1 :]]
        x, axis, start, end, step = filled
        size = x.shape[axis] if -x.ndim <= axis < x.ndim else None
        if type(start) is type(end) is type(size) is type(step) is int and step > 0:
            start, end, _ = slice(start, end).indices(size)
            if 0 < end - start < size:
                return self._record(operator, (x, axis, start, end, step), kwargs, _SLICE)
        return self._record(operator, args, kwargs)

    def _as_strided(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """A tape knows nothing of offsets, so one that is given must count from the first element."""
        x, recorder, result = args[0], self._recorder, NotImplemented
        if len(args) < 4 or args[3] is None:
            return self._record(operator, args, kwargs)
        pending, slot = recorder.pending, recorder.slot(x) if isinstance(x, StandIn) else -1
        if slot < 0 or slot in pending.borrowed:
            is_first = not (x if slot < 0 else pending.borrowed[slot]).storage_offset()
            recorder.is_whole = False
        else:
            is_first = pending.ask(("is owner", slot), lambda tape: tape.storages[slot] == slot)
        if is_first:
            result = self._record(operator, args, kwargs)
        return self._or_help(result, operator, args, kwargs)

    def _change_view(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        x, recorder = args[0], self._recorder
        if not isinstance(x, StandIn) or x._owner is not recorder or x._slot in recorder.pending.borrowed:
            return recorder.help(operator.overload, args, kwargs, Refusal(""))
        with self._again():
            view = getattr(x, operator.base_name)(*args[1:], **kwargs)
        if not isinstance(view, StandIn):
            return recorder.help(operator.overload, args, kwargs, Refusal(""))
        with _private.DisableTorchDispatch():
            Tensor.data.__set__(x, view)  # type: ignore[attr-defined]
        recorder.rebind(x, view)
        return x

    def _draw(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        if self._recorder.is_export and kwargs.get("generator") is None:
            return self._record(operator, args, kwargs)
        with self._again():
            result = (
                NotImplemented if self._recorder.is_export else draw(self._recorder, operator, args, kwargs)
            )
        return self._or_help(result, operator, args, kwargs)

    def _for_each(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        with self._again():
            result = for_each(operator, args, kwargs)
        return self._or_help(result, operator, args, kwargs)

    def _mark(self, operator: Aten, args: Args, kwargs: Kwargs) -> Any:
        """The profiler's marks. One shows where C++ will keep tensors and wait for autograd's own hooks."""
        if isinstance(args[0], str) and args[0].startswith("DistributedDataParallel"):
            self._recorder.note_slow("`DistributedDataParallel`, with all that follows it,")
            self._recorder.flush()
            self._recorder.is_eager = True
        return operator.overload(*args, **kwargs)


_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(["item.default", "_local_scalar_dense.default", "is_nonzero.default"], Dispatch._read),
    "equal.default": Dispatch._equal,
    "_is_all_true.default": Dispatch._check,
    "lift_fresh.default": Dispatch._lift,
    "detach.default": Dispatch._detach,
    "select.int": Dispatch._select,
    "slice.Tensor": Dispatch._slice,
    "as_strided.default": Dispatch._as_strided,
}


def _route(operator: Aten) -> tuple[Aten, Handler]:
    name = operator.overload.overloadpacket.__name__
    if operator.overload.namespace == "profiler":
        return operator, Dispatch._mark
    if name in _VIEWS_IN_PLACE:
        return operator, Dispatch._change_view
    if name in _TRIED:
        return operator, Dispatch._try
    if name in autocast.RECURRENT:
        return operator, Dispatch._recur
    if name.startswith("_foreach_"):
        return operator, Dispatch._for_each
    if operator.is_random and not draws_masks(operator):
        return operator, Dispatch._draw
    return operator, _HANDLERS.get(operator.name, Dispatch._record)
