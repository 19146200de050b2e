"""Takes the tensors out of nested arguments and results, and puts others in their places."""

import collections
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anfora.torch._state.purity import native_bases

# All of a value but its tensors. Two values with equal outlines differ only in those.
Outline = tuple[str, Any, Any] | None

_ATOMS = {types.NoneType, bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size}
_MAPPINGS = {dict, collections.OrderedDict, object}


class Same:
    """An object that equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def is_data(value: Any) -> bool:
    """Whether an object is one of a batch's containers, and not something that lasts."""
    if isinstance(value, tuple | list | dict | collections.UserDict) or dataclasses.is_dataclass(value):
        return not isinstance(value, type | nn.Module)
    is_plain = not isinstance(value, nn.Module) and type(value).__dictoffset__ != 0
    return is_plain and any(isinstance(item, Tensor) for item in vars(value).values())


class Flattened:
    """`opens` tells the objects to look into from those that are taken as they are."""

    def __init__(self, value: Any, opens: Callable[[Any], bool] = is_data) -> None:
        self.tensors: list[Tensor] = []
        self.kept: list[Any] = []
        self.classes: list[type] = []
        self._opens, self._opened = opens, set[int]()
        # The containers that are done, each with its turn. A model's output holds each of its parts twice.
        self._done: dict[int, int] = {}
        self.outline = self._flatten(value)

    def _flatten(self, value: Any) -> Outline:
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return None
        if kind is tuple:
            return "items", kind, tuple([self._flatten(item) for item in value])
        if kind is torch.SymInt or (kind is torch.Size and value):
            return "atom", kind, int(value) if kind is torch.SymInt else torch.Size(map(int, value))
        if kind in _ATOMS:
            return "atom", kind, value
        if kind is float:
            return "float", kind, repr(value)
        if id(value) in self._done:
            return "again", kind, self._done[id(value)]
        if id(value) not in self._opened and self._opens(value) and (outline := self._open(value, kind)):
            self._done[id(value)] = len(self._done)
            return outline
        self.kept.append(value)
        return "same", kind, Same(value)

    def _open(self, value: Any, kind: type) -> Outline:
        self._opened.add(id(value))
        if kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            self.classes.append(kind)
            return "items", kind, tuple([self._flatten(item) for item in value])
        if kind is dict:
            return "mapping", kind, self._entries(value)
        if _is_rebuildable(kind):
            self.classes.append(kind)
            entries = self._entries(value) if isinstance(value, dict) else ()
            return "object", kind, (entries, self._entries(vars(value)))
        return None

    def _entries(self, mapping: dict[Any, Any]) -> Any:
        items = (
            collections.OrderedDict.items(mapping)
            if isinstance(mapping, collections.OrderedDict)
            else dict.items(mapping)
        )
        return tuple(
            [(key if type(key) is str else self._flatten(key), self._flatten(item)) for key, item in items]
        )


def _is_rebuildable(kind: type) -> bool:
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return (
        kind.__dictoffset__ != 0
        and not has_slots
        and native_bases(kind) <= {*_MAPPINGS, types.SimpleNamespace}
    )


def unflatten(outline: Any, tensors: Iterator[Tensor], done: list[Any] | None = None) -> Any:
    if outline is None:
        return next(tensors)
    (form, kind, content), done = outline, [] if done is None else done
    match form:
        case "atom":
            return content
        case "again":
            return done[content]
        case "items":
            items = [next(tensors) if item is None else unflatten(item, tensors, done) for item in content]
            if kind is tuple:
                return tuple(items)
            value = kind._make(items) if hasattr(kind, "_make") else kind(items)
        case "mapping":
            value = dict(_pairs(content, tensors, done))
        case "object":
            base: Any = min(native_bases(kind), key=kind.__mro__.index)
            value = base.__new__(kind)
            for key, item in _pairs(content[0], tensors, done):
                base.__setitem__(value, key, item)
            vars(value).update(_pairs(content[1], tensors, done))
        case _:
            return content.value if form == "same" else float(content)
    done.append(value)
    return value


def _pairs(entries: Any, tensors: Iterator[Tensor], done: list[Any]) -> list[tuple[Any, Any]]:
    return [
        (key if type(key) is str else unflatten(key, tensors, done), unflatten(item, tensors, done))
        for key, item in entries
    ]


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy with each tensor changed."""
    found = Flattened(value)
    return unflatten(found.outline, map(change, found.tensors))
