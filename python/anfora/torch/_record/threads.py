"""Sets aside all that a recording has put in PyTorch's thread-local state."""

import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anfora.torch import _private
from anfora.torch._state.observer import Observer

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

# These give back the values that they take.
_HARMLESS_HOOKS = ("torch.utils.checkpoint.", "torch.autograd.graph.save_on_cpu.")
_AUTOCAST = {"cpu": _private.DispatchKey.AutocastCPU, "cuda": _private.DispatchKey.AutocastCUDA}


def autocast_devices() -> Sequence[str]:
    return [device for device in _AUTOCAST if torch.is_autocast_enabled(device)]


class _Active(threading.local):
    recorder: "Recorder | None" = None


active = _Active()


class ThreadState:
    """As it is before a recording starts."""

    def __init__(self) -> None:
        self.included, self.excluded = (
            _private.dispatch_tls_local_include_set(),
            _private.dispatch_tls_local_exclude_set(),
        )
        self.is_inference = torch.is_inference_mode_enabled()
        self._hooks = _private.saved_tensor_hooks(True)

    def users_hooks(self) -> Any:
        """Hooks on saved tensors that have been set since."""
        if not (pair := _private.saved_tensor_hooks(True)) or pair == self._hooks:
            return None
        name = f"{getattr(pair[1], '__module__', '')}.{getattr(pair[1], '__qualname__', '')}"
        return None if name.startswith(_HARMLESS_HOOKS) else pair

    def is_plain(self) -> bool:
        """Whether `Outside` would have nothing to set aside, as is usual once the recording has ended."""
        return not (
            active.recorder
            or _private.len_torch_function_stack()
            or _private.len_torch_dispatch_stack()
            or _private.is_any_autocast_enabled()
            or _private.saved_tensor_hooks(True)
            or sys.gettrace()
            or torch.is_inference_mode_enabled() is not self.is_inference
        )


class Outside:
    """Gradient mode stays as it is now. Autocast is on for the devices named.

    The modes that may be kept are the dispatch modes and the hooks that the user's code has set.
    """

    def __init__(self, state: ThreadState, autocast: Sequence[str], keeps_modes: bool) -> None:
        self._state, self._autocast, self._keeps_modes = state, autocast, keeps_modes

    def __enter__(self) -> None:
        state, has_grad = self._state, torch.is_grad_enabled()
        self._tracer = tracer if isinstance(tracer := sys.gettrace(), Observer) else None
        if self._tracer:
            sys.settrace(None)
        self._recorder, active.recorder, excluded = active.recorder, None, state.excluded
        for device, key in _AUTOCAST.items():
            excluded = excluded.remove(key) if device in self._autocast else excluded.add(key)
        self._functions = [
            _private.pop_torch_function_stack() for _ in range(_private.len_torch_function_stack())
        ]
        self._dispatches = [
            _private.pop_torch_dispatch_stack(None) for _ in range(_private.len_torch_dispatch_stack())
        ]
        # Those of `checkpoint` would recompute what the recording has never saved.
        self._hooks, self._kept_hooks = [], self._keeps_modes and state.users_hooks()
        while pair := _private.saved_tensor_hooks(True):
            self._hooks.append(pair)
            _private.pop_saved_tensor_hooks()
        self._guards = (
            _private.InferenceMode(state.is_inference),
            _private.ForceDispatchKeyGuard(state.included, excluded),
        )
        for guard in self._guards:
            guard.__enter__()
        _private.set_grad_enabled(has_grad)
        self._kept = self._dispatches[:-1] if self._keeps_modes else []
        for mode in reversed(self._kept):
            _private.push_on_torch_dispatch_stack(mode)
        if self._kept_hooks:
            _private.push_saved_tensor_hooks(*self._kept_hooks)

    def __exit__(self, *_: object) -> None:
        if self._kept_hooks:
            _private.pop_saved_tensor_hooks()
        for _mode in self._kept:
            _private.pop_torch_dispatch_stack(None)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        for pair in reversed(self._hooks):
            _private.push_saved_tensor_hooks(*pair)
        for mode in reversed(self._dispatches):
            _private.push_on_torch_dispatch_stack(mode)
        for mode in reversed(self._functions):
            _private.push_on_torch_function_stack(mode)
        active.recorder = self._recorder
        if self._tracer:
            sys.settrace(self._tracer)
