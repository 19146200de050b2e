"""A recording stands for some of PyTorch's functions, but not for what a script has put in their place."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from anfora.torch._record.recorder import Recorder
from anfora.torch._state.lines import Line

# The modules of optimizers also import functions from `typing`.
_MAKERS = ("torch.", "anfora.", "typing")


def is_stock(function: Any) -> bool:
    return type(function) is not FunctionType or function.__globals__.get("__name__", "").startswith(_MAKERS)


def are_stock(recorder: Recorder, namespace: dict[str, Any], names: Iterable[str] = ()) -> bool:
    """Tests these globals, or else all that are functions. A call that is skipped tests them too."""
    names = names or [name for name, value in namespace.items() if type(value) is FunctionType]
    if recorder.observer and recorder.observer.is_on:
        recorder.observer.snapshot.visit_line(Line(globals={(name,) for name in names}), namespace, {})
    return all(is_stock(namespace[name]) for name in names)
