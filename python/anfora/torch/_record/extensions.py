"""C++ and CUDA extensions, whose functions reach a tensor's memory with no operator that a mode would see.

Only a profile function hears of their calls. It slows all Python down, so it is set only if one is loaded.
"""

import ctypes
import functools
import itertools
import sys
from collections.abc import Collection
from importlib.machinery import ExtensionFileLoader
from types import FrameType, ModuleType
from typing import Any

from anfora.torch._record import dlpack
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.threads import Outside


@functools.cache
def _takes_tensors(path: str) -> bool:
    """Whether it links to the part of PyTorch that unwraps them."""
    if sys.platform == "win32":
        with open(path, "rb") as file:
            return b"torch_python.dll" in file.read()
    return hasattr(ctypes.CDLL(path), "THPVariableClass")


def _is_extension(module: Any) -> bool:
    # A lazy module would load itself for an attribute.
    loader = vars(module).get("__loader__") if type(module) is ModuleType else None
    return (
        isinstance(loader, ExtensionFileLoader) and loader.name != "torch._C" and _takes_tensors(loader.path)
    )


@functools.lru_cache(maxsize=1)
def _is_any_imported(_count_of_modules: int) -> bool:
    return any(map(_is_extension, list(sys.modules.values())))


def _built() -> Collection[str]:
    """The names of those that PyTorch has built on the fly, which are not among the modules."""
    builds = getattr(sys.modules.get("torch.utils.cpp_extension"), "JIT_EXTENSION_VERSIONER", None)
    return builds.entries if builds else ()


@functools.cache
def _is_of_extension(name: str) -> bool:
    """For the module of a native function, which may be a part of an extension."""
    names = list(itertools.accumulate(name.split("."), "{}.{}".format))
    is_built = names[0] in _built() or names[0].rpartition("_v")[0] in _built()
    return is_built or any(_is_extension(sys.modules.get(name)) for name in names)


def _takes_memory(function: Any) -> bool:
    return function is dlpack.TO_DLPACK or _is_of_extension(function.__module__ or "")


class Watch:
    """Has each function of an extension run on real tensors, outside the recording."""

    def __init__(self) -> None:
        self._running: tuple[FrameType, Outside] | None = None

    def start(self, recorder: Recorder) -> None:
        if isinstance(profile := sys.getprofile(), Watch) or not (
            _built() or _is_any_imported(len(sys.modules)) or dlpack.is_held_elsewhere()
        ):
            return
        if profile is None:
            sys.setprofile(self)
        else:
            recorder.note_slow("a call that may use an extension, under a profiler,")
            recorder.flush()
            recorder.is_eager = True

    def stop(self) -> None:
        if sys.getprofile() is self:
            sys.setprofile(None)

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self._running:
            if frame is self._running[0]:
                outside, self._running = self._running[1], None
                outside.__exit__()
        elif event == "c_call" and _takes_memory(function) and active.recorder:
            recorder = active.recorder
            recorder.note_slow(f"the extension's function `{function.__module__}.{function.__name__}`")
            recorder.flush()
            self._running = frame, recorder.outside(recorder.autocast)
            self._running[1].__enter__()
