"""Copies of Python's objects: what has changed since, how to undo that, and guards that nothing will."""

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from anfora._native import Guards
from anfora.torch._state.purity import UNSEEN_MODULES

MISSING: Any = object()
# In place of a key: all the items of a sequence, or a function's result.
_ITEMS, _RESULT = object(), object()


class Change(NamedTuple):
    holder: Any
    key: Any
    old: Any
    new: Any

    @property
    def is_edit(self) -> bool:
        """Whether it is a change to an object, and not to what a function gives."""
        return self.key is not _RESULT


class Namespace(NamedTuple):
    """The dictionary of an instance, a class or a module."""

    entries: dict[Any, Any]
    owner: Any
    copy: dict[Any, Any]


def attribute_of(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def misses_of(cache: Any) -> int:
    return int(cache.cache_info().misses)


def _is_patch(value: Any) -> bool:
    """A recording's come and go."""
    return type(value) is types.FunctionType and str(value.__globals__.get("__name__")).startswith(
        UNSEEN_MODULES
    )


def _is_same(a: Any, b: Any) -> bool:
    is_equal = a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))
    return is_equal or _is_patch(a) or _is_patch(b)


class Copies:
    def __init__(self) -> None:
        # By the dictionary's `id`. Of the globals, only the names that have been used are copied.
        self.namespaces: dict[int, Namespace] = {}
        self.globals: dict[int, Namespace] = {}
        self.mappings: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self.sequences: list[tuple[Any, list[Any]]] = []
        self.classes: list[tuple[Any, type]] = []
        self.attributes: list[tuple[Any, str, Any]] = []
        self.results: list[tuple[Callable[[], Any], Any]] = []

    def changes(self) -> list[Change]:
        changes = [change for change in self._comparisons() if not _is_same(change.old, change.new)]
        for sequence, items in self.sequences:
            if len(now := list(sequence)) != len(items) or not all(map(_is_same, now, items)):
                changes.append(Change(sequence, _ITEMS, items, now))
        return changes

    def _comparisons(self) -> Iterator[Change]:
        for mapping, copy in [*((x.entries, x.copy) for x in self.namespaces.values()), *self.mappings]:
            now = dict(dict.items(mapping))
            for key in copy | now:
                if (old := copy.get(key, MISSING)) is not (new := now.get(key, MISSING)):
                    yield Change(mapping, key, old, new)
        for entries, _, copy in self.globals.values():
            yield from (Change(entries, key, old, entries.get(key, MISSING)) for key, old in copy.items())
        yield from (Change(x, name, old, attribute_of(x, name)) for x, name, old in self.attributes)
        yield from (Change(function, _RESULT, old, function()) for function, old in self.results)
        yield from (Change(x, "__class__", old, type(x)) for x, old in self.classes)

    def restore(self, changes: Iterable[Change]) -> None:
        """What has been imported stays so."""
        for holder, key, old, new in changes:
            owner = self.namespaces[id(holder)].owner if id(holder) in self.namespaces else None
            if key is _ITEMS:
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(old)
            elif key is _RESULT:
                if getattr(holder, "func", None) is misses_of:
                    holder.args[0].cache_clear()
            elif isinstance(new, types.ModuleType):
                continue
            elif isinstance(holder, dict) and not isinstance(owner, type):
                base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
                base.pop(holder, key, None) if old is MISSING else base.__setitem__(holder, key, old)
            else:
                base, target = (type, owner) if isinstance(owner, type) else (object, holder)
                base.__delattr__(target, key) if old is MISSING else base.__setattr__(target, key, old)

    def guards(self, is_watched: Callable[[Any, Any, Any], bool]) -> Guards:
        """On the objects as they are now. `is_watched` takes an owner, an attribute's name and its value."""
        guards = Guards()
        for entries, owner, _ in self.namespaces.values():
            guards.dictionary(
                entries, {key for key, value in entries.items() if is_watched(owner, key, value)}
            )
        for mapping, _ in self.mappings:
            guards.dictionary(mapping)
            if isinstance(mapping, collections.OrderedDict) and len(mapping) > 1:
                guards.items(mapping)
        for entries, _, copy in self.globals.values():
            guards.entries(entries, set(copy))
        for sequence, _ in self.sequences:
            guards.items(sequence)
        for instance, _ in self.classes:
            guards.instance(instance)
        for owner, name, value in self.attributes:
            if value is MISSING:
                guards.result(functools.partial(attribute_of, owner, name))
            else:
                guards.attribute(owner, name)
        for function, _ in self.results:
            guards.result(function)
        return guards
