"""`to_dlpack`, which takes a tensor's memory with no operator, and is often imported by name.

It is replaced in every module. If anything else holds it too, such as a closure, its calls must be heard as
an extension's are.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from anfora.torch._record.recorder import Recorder, active

TO_DLPACK = torch.to_dlpack  # type: ignore[attr-defined]
# `torch._C` keeps a spare copy of its globals.
_SPARE_HOLDERS = 1
_aliases: list[tuple[dict[str, Any], str]] = []


def on_memory(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls such a function of PyTorch's."""
    recorder.note_slow(f"`{original.__name__}`")
    return recorder.with_values(lambda: original(*args, **kwargs))


def _replacement(*args: Any, **kwargs: Any) -> Any:
    recorder = active.recorder
    return on_memory(recorder, TO_DLPACK, *args, **kwargs) if recorder else TO_DLPACK(*args, **kwargs)


@functools.lru_cache(maxsize=1)
def _find_aliases(_count_of_modules: int, _count_of_holders: int) -> None:
    namespaces = (vars(x) for x in list(sys.modules.values()) if type(x) is ModuleType)
    holders = {
        id(x): x for x in namespaces if x is not globals() and id(TO_DLPACK) in map(id, list(x.values()))
    }
    _aliases[:] = [
        (x, name) for x in holders.values() for name, value in list(x.items()) if value is TO_DLPACK
    ]


def _swap(old: Any, new: Any) -> None:
    for namespace, name in _aliases:
        if namespace.get(name) is old:
            namespace[name] = new


def patch() -> None:
    _find_aliases(len(sys.modules), sys.getrefcount(TO_DLPACK))
    _swap(TO_DLPACK, _replacement)


def restore() -> None:
    _swap(_replacement, TO_DLPACK)


def is_held_elsewhere() -> bool:
    """While it is patched. This module holds it, and so does the count's argument."""
    return sys.getrefcount(TO_DLPACK) > 2 + _SPARE_HOLDERS
