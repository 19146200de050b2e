"""Keeps the user's modules as they were through a recording, and finds what it did to them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as module_globals
from torch.nn.modules.batchnorm import _BatchNorm

from anfora.torch._operators import tensors_in
from anfora.torch._recorder import Recorder
from anfora.torch._watch import Watch

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)

Namespace = dict[str, Any]


class Modules:
    """The root's modules, and any others that get called."""

    def __init__(self, root: nn.Module) -> None:
        self.names: dict[int, str] = {}
        self.tensor_names: dict[int, list[str]] = {}
        self.recorder = Recorder(self.names)
        self._modules: list[nn.Module] = []
        # Each dictionary of a module's tensors, layers or hooks, with a copy from before the recording.
        self._saved: list[tuple[nn.Module, Namespace, Namespace]] = []
        self._thread = threading.get_ident()
        self._add(root, "")

    def _add(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if id(module) in self.names:
                continue
            self.names[id(module)] = f"{path} ({type(module).__name__})" if path else type(module).__name__
            self._modules.append(module)
            for namespace in (vars(module), module._parameters, module._buffers):
                self._saved.append((module, namespace, dict(namespace)))
                for key, value in namespace.items():
                    if isinstance(value, Tensor):
                        self.tensor_names.setdefault(id(value), []).append(f"{path}.{key}".lstrip("."))
            # Code that adds a hook or a layer once notes that in an attribute. Both must be undone alike.
            for name in ("_modules", *_HOOKS, *_HOOK_OPTIONS):
                self._saved.append((module, vars(module)[name], dict(vars(module)[name])))
            if isinstance(module, _BatchNorm) and module.momentum is None and module.track_running_stats:
                # Its forward pass would read the count as a Python number.
                module.momentum = 0.0
                self.recorder.batch_counts[id(module.running_mean)] = module.get_buffer("num_batches_tracked")

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if id(module) not in self.names:
            self._add(module, type(module).__name__)
        if any(module._get_backward_hooks()) or module._get_backward_pre_hooks():
            self.recorder.refuse(f"{self.names[id(module)]} has backward hooks, which are not supported")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Undoes, at the end, whatever has been assigned to the modules' attributes."""

        def is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
            """PyTorch would read the mask, only to skip applying it."""
            return is_causal is True

        try:
            with (
                module_globals.register_module_forward_pre_hook(self._before_forward),
                mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", is_causal),
            ):
                yield
        finally:
            for _, namespace, before in self._saved:
                namespace.clear()
                namespace.update(before)

    def _assignments(self) -> Iterator[tuple[str, Namespace, str, Any, Any]]:
        for module, namespace, before in self._saved:
            for key, value in namespace.items():
                if value is not before.get(key):
                    yield f"`{key}` of {self.names[id(module)]}", before, key, before.get(key), value

    def record_assignments(self) -> list[tuple[Namespace, str]]:
        """Records `self.state = ...` and `tensor.data = ...` as writes to the tensor that was there.

        Gives the places of the former.
        """
        recorder, places = self.recorder, []
        writes = [(recorder.borrowed[key][1], new) for key, new in recorder.replaced.items()]
        for name, before, key, old, new in self._assignments():
            if isinstance(old, nn.Parameter) or isinstance(new, nn.Parameter):
                recorder.refuse(f"the parameter {name} is replaced during the step, which is not supported")
            is_buffer = any(before is saved and live is m._buffers for m, live, saved in self._saved)
            if not isinstance(old, Tensor) or not (is_buffer or id(old) in recorder.borrowed):
                continue
            if isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype):
                if len(self.tensor_names[id(old)]) > 1:
                    recorder.refuse(f"{name} is assigned to, but its tensor has other names too")
                recorder.fake(old)
                writes.append((recorder.borrowed[id(old)][1], new))
                places.append((before, key))
            elif not isinstance(new, Tensor) or recorder.number(new) in recorder.varying:
                recorder.refuse(f"{name} changes its shape or type during the step, which is not supported")
        with torch.no_grad():
            for old, new in [(old, new.clone()) for old, new in writes]:
                old.copy_(new)
        return places

    def left_behind(self) -> set[int]:
        """The tensors that vary from step to step, and are now in attributes that were not read."""
        recorder, left, carried = self.recorder, set[int](), set[int]()
        for *_, old, new in self._assignments():
            fakes = [tensor for tensor in tensors_in(new) if isinstance(tensor, FakeTensor)]
            (carried if id(old) in recorder.borrowed else left).update(map(recorder.number, fakes))
        return (left - carried) & recorder.varying

    def replace(self, before: Namespace, key: str, value: Tensor) -> None:
        """Changes an attribute for good, after the recording."""
        next(live for _, live, saved in self._saved if saved is before)[key] = value

    def watch(self) -> Watch:
        watch = Watch()
        for module in self._modules:
            attributes = vars(module)
            tensors = [key for key, value in attributes.items() if isinstance(value, Tensor)]
            watch.entries(attributes, ["training", *tensors])
            for name in _REGISTRIES + _HOOKS:
                watch.dictionary(attributes[name])
        for name in _HOOKS:
            watch.dictionary(getattr(module_globals, f"_global{name}"))
        return watch
