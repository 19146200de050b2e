"""Sets aside all that a recording has put in PyTorch's thread-local state."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey

_C: Any = torch._C
_AUTOCAST = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


def autocast_devices() -> Sequence[str]:
    return [device for device in _AUTOCAST if torch.is_autocast_enabled(device)]


class ThreadState:
    """As it is before a recording starts."""

    def __init__(self) -> None:
        self._included, self._excluded = (
            _C._dispatch_tls_local_include_set(),
            _C._dispatch_tls_local_exclude_set(),
        )
        self._is_inference = torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def restored(self, autocast: Sequence[str] = (), keeps_modes: bool = False) -> Iterator[None]:
        """Gradient mode stays as it is now. Autocast is on for the devices named.

        The dispatch modes that may be kept are those which the user's code has put above the recorder's.
        """
        excluded, tracer, has_grad = self._excluded, sys.gettrace(), torch.is_grad_enabled()
        for device, key in _AUTOCAST.items():
            excluded = excluded.remove(key) if device in autocast else excluded.add(key)
        functions = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        dispatches = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        # Those of `checkpoint` would recompute what the recording has never saved.
        hooks = []
        while pair := _C._autograd._top_saved_tensors_default_hooks(True):
            hooks.append(pair)
            _C._autograd._pop_saved_tensors_default_hooks()
        is_observed = getattr(tracer, "is_observer", False)
        if is_observed:
            sys.settrace(None)
        try:
            with _C._InferenceMode(self._is_inference), _C._ForceDispatchKeyGuard(self._included, excluded):
                _C._set_grad_enabled(has_grad)
                kept = dispatches[:-1] if keeps_modes else []
                for mode in reversed(kept):
                    _C._push_on_torch_dispatch_stack(mode)
                try:
                    yield
                finally:
                    for _ in kept:
                        _C._pop_torch_dispatch_stack(None)
        finally:
            for pair in reversed(hooks):
                _C._autograd._push_saved_tensors_default_hooks(*pair)
            for mode in reversed(dispatches):
                _C._push_on_torch_dispatch_stack(mode)
            for mode in reversed(functions):
                _C._push_on_torch_function_stack(mode)
            if is_observed:
                sys.settrace(tracer)
