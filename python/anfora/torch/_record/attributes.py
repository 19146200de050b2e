"""Copies of modules' plain attributes, which show what a checkpoint's function has changed."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

from torch import nn

_PYTORCHS = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, deque)


class Attributes:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Each module, with its attributes, and the contents of those that are containers.
        self._copies: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Any]]] = {}
        for module in modules:
            self.note(module)

    def modules(self) -> Iterator[nn.Module]:
        return (module for module, *_ in self._copies.values())

    def note(self, module: nn.Module) -> None:
        if id(module) not in self._copies:
            own = {name: x for name, x in vars(module).items() if name not in _PYTORCHS}
            contents = {name: copy.copy(x) for name, x in own.items() if isinstance(x, _CONTAINERS)}
            self._copies[id(module)] = module, own, contents

    def changes(self) -> Iterator[tuple[Any, Any]]:
        """The old and the new value of each attribute that differs."""
        for module, own, contents in self._copies.values():
            for name, new in vars(module).items():
                if name not in _PYTORCHS and not _is_same(old := contents.get(name, own.get(name)), new):
                    yield old, new

    def restore(self) -> None:
        for module, own, contents in self._copies.values():
            for name in vars(module).keys() - own.keys() - _PYTORCHS:
                del vars(module)[name]
            vars(module).update(own)
            for name, old in contents.items():
                if not _is_same(old, container := own[name]):
                    container.clear()
                    (container.update if isinstance(container, dict | set) else container.extend)(old)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, _CONTAINERS):
        olds, news = (x.values() if isinstance(x, dict) else x for x in (old, new))
        return len(old) == len(new) and (all(map(is_, olds, news)) or all(map(_is_same, olds, news)))
    return isinstance(old, int | float | str) and old == new
