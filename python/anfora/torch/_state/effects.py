"""Finds what a call changes in Python by reading the code that it could run, with no tracing.

The user's code is all read. A library's is read in the files of the functions and modules that are noted.
"""

import builtins
import functools
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from anfora.torch._state.copies import Change
from anfora.torch._state.generators import resetter, state_of
from anfora.torch._state.lines import Line, lines_of
from anfora.torch._state.snapshot import Snapshot, is_installed

# PyTorch's own code reaches these.
_CALLED = "forward", "__wrapped__", "_forward_hooks", "_forward_pre_hooks"
_PYTORCHS = frozenset(vars(nn.Module()))


class Effects:
    def __init__(self) -> None:
        # The objects that keep their state in C.
        self._hidden: list[Any] = []
        self._generators: list[tuple[Any, bytes, Callable[[], Any]]] = []
        # Whether the code could advance an iterator or a file, which can be neither compared nor put back.
        self.is_blind = False
        self._snapshot = Snapshot(self._hidden.append)
        self._snapshot.visit(names=_CALLED)
        self._noted: dict[int, Any] = {}
        self._libraries: set[str] = set()
        self._unread: dict[str, list[FunctionType]] = defaultdict(list)

    def noted(self) -> list[Any]:
        return list(self._noted.values())

    def note(self, value: Any) -> None:
        """Takes a function or a module before it is called, or an argument of one."""
        if id(value) in self._noted:
            return
        self._noted[id(value)], snapshot = value, self._snapshot
        own = [x for name, x in vars(value).items() if name not in _PYTORCHS] if _is_module(value) else []
        snapshot.visit([value, *(x for x in own if issubclass(type(x), list | dict | set | deque))])
        if callable(value) and not (name := str(getattr(value, "__module__", ""))).startswith("torch."):
            self._libraries.add(name)
            snapshot.functions += self._unread.pop(name, ())
        while snapshot.functions:
            function = snapshot.functions.pop()
            if is_installed(function) and function.__module__ not in self._libraries:
                self._unread[function.__module__].append(function)
            else:
                snapshot.visit_line(_all_lines(function.__code__), function.__globals__, vars(builtins))
        while self._hidden:
            hidden = self._hidden.pop()
            self.is_blind |= isinstance(hidden, Iterator)
            self._generators.append((hidden, state_of(hidden), resetter(hidden)))

    def changes(self) -> list[Change]:
        draws = [Change(x, "state", old, state_of(x)) for x, old, _ in self._generators]
        return [x for x in self._snapshot.copies.edits() + draws if not _is_equal(x.old, x.new)]

    def restore(self) -> None:
        self._snapshot.copies.restore(self._snapshot.copies.edits())
        for *_, reset in self._generators:
            reset()


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


@functools.lru_cache(maxsize=4096)
def _all_lines(code: CodeType) -> Line:
    """As one, with those of the functions that it defines."""
    inner = (_all_lines(x) for x in code.co_consts if isinstance(x, CodeType))
    whole = Line()
    for line in itertools.chain(lines_of(code, code.co_filename).values(), inner):
        whole.names |= line.names
        whole.globals |= line.globals
        whole.imports |= line.imports
    return whole


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return _is_equal(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_equal, old, new)))
    return isinstance(old, int | float | str | bytes | set) and old == new
