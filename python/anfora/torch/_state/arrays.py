"""Finds the NumPy arrays that some code could reach, without running it."""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from anfora.torch._state.lines import lines_of
from anfora.torch._state.snapshot import INSTALLED, Snapshot

# PyTorch looks these up for the user's code.
_IMPLICIT = ("forward", "backward", "_modules", "_forward_hooks", "_forward_pre_hooks", "step")


def reachable_arrays(roots: Iterable[Any]) -> list[Any]:
    """Any line of the user's functions may run, but for those of constructors."""
    found: list[Any] = []
    snapshot = Snapshot(found.append)
    snapshot.visit(roots, _IMPLICIT)
    # The list grows meanwhile.
    for function in snapshot.functions:
        if function.__name__ != "__init__" and not function.__code__.co_filename.startswith(INSTALLED):
            for code in _with_inner(function.__code__):
                for line in lines_of(code, code.co_filename).values():
                    snapshot.visit_line(line, function.__globals__, {})
    return [value for value in found if isinstance(value, np.ndarray)]


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from _with_inner(inner)
