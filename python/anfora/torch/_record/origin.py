"""Finds the line of the user's code that an operator comes from."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from anfora.torch._bytecode import guarded_spans

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    f"{Path(__file__).parents[2]}{os.sep}",
    contextlib.__file__,
    "<",
)
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENTRY = "record_call"


class Unrecordable(BaseException):
    """Ends a dry run. The arguments are a place and what happens there. Users' code must not catch it."""


def origin(name_of: Callable[[Any], str], frame: FrameType | None = None) -> str:
    """The line that is running, and its layer. PyTorch's own line serves if there is no other."""
    place = fallback = layer = ""
    frame = frame or sys._getframe(1)
    while frame and not (place and layer) and frame.f_code.co_name != _ENTRY:
        code = frame.f_code
        if not place and not code.co_filename.startswith(_LIBRARIES):
            place = f"{code.co_filename}:{frame.f_lineno}"
        if code.co_filename.startswith(_LIBRARIES[0]):
            fallback = fallback or f"{code.co_filename}:{frame.f_lineno}"
        if not layer and code.co_name == "forward" and code.co_argcount:
            # `f_locals` would keep every stand-in of the frame alive.
            module = frame.f_back.f_locals.get("self") if _is_module_call(frame.f_back) else None  # type: ignore[union-attr]
            layer = name_of(module) and f"{name_of(module)} ({type(module).__name__})"
        frame = frame.f_back
    return ", in ".join(filter(None, (place or fallback, layer))) or "the model"


def _is_module_call(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code is _MODULE_CALL


def may_be_caught() -> bool:
    """Whether some line of the user's code that is running may be inside a `try` with an `except`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != _ENTRY:
        if any(frame.f_lasti in span for span in _guarded_spans(frame.f_code)):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _guarded_spans(code: CodeType) -> list[range]:
    return [] if code.co_filename.startswith(_LIBRARIES) else guarded_spans(code)
