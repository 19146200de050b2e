"""All the Python state that some code could read or write, as it was before the code could reach it.

Code reaches an attribute only by its name, so attributes are followed as their names come up. The items of
containers are all followed.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from anfora._native import Guards
from anfora.torch._skip import purity

_MAX_OBJECTS = 100_000
MISSING: Any = object()
_get = object.__getattribute__


def _is_same(a: Any, b: Any) -> bool:
    if a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b)):
        return True
    # A recording's patches come and go.
    return any(
        type(x) is types.FunctionType and x.__globals__.get("__name__", "").startswith(purity.UNSEEN_MODULES)
        for x in (a, b)
    )


def _attribute(owner: Any, name: str) -> Any:
    try:
        return _get(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def _lacks(owner: Any, name: str) -> bool:
    return _attribute(owner, name) is MISSING


def _cache_size(cache: Any) -> int:
    return int(cache.cache_info().misses)


class Snapshot:
    """`doubt` hears of each object whose state cannot be known."""

    def __init__(self, doubt: Callable[[Any], None]) -> None:
        self._doubt = doubt
        # Each name that has come up, with whether it serves for a module too. Mere text does not.
        self._names: set[tuple[str, bool]] = set()
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {id(sys.modules): sys.modules}
        self._stack: list[Any] = []
        # The values of the attributes whose names have not come up.
        self._waiting: dict[tuple[str, bool], list[Any]] = collections.defaultdict(list)
        # Each with its owner and a copy.
        self._namespaces: dict[int, tuple[dict[Any, Any], Any, dict[Any, Any]]] = {}
        self._mappings: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._globals: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._instances: list[tuple[Any, type]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._results: list[tuple[Callable[[], Any], Any]] = []

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen or isinstance(value, purity.ATOMS)

    def visit(self, values: Iterable[Any] = (), names: Iterable[str] = ()) -> None:
        stack = self._stack
        stack += values
        for name in names:
            self._note((name, False))
            self._note((name, True))
        while stack:
            value = stack.pop()
            if type(value) is str:
                # It may name an attribute.
                self._note((value, False))
            elif (
                id(value) not in self._seen
                and not issubclass(type(value), purity.ATOMS)
                and value is not MISSING
            ):
                self._seen[id(value)] = value
                self._enter(value)

    def visit_path(self, namespace: dict[str, Any], path: Sequence[str]) -> bool:
        """Follows a name, and the attributes after it while they are modules'. False if it is not there.

        The rest of those modules stays out of reach.
        """
        _, values = self._globals.get(id(namespace)) or self._globals.setdefault(
            id(namespace), (namespace, {})
        )
        value = values.setdefault(path[0], namespace.get(path[0], MISSING))
        is_module = len(path) > 1 and issubclass(type(value), types.ModuleType)
        if not (is_module and self.visit_path(_dict_of(value), path[1:])):
            self.visit([value])
        return value is not MISSING

    def open(self, value: Any) -> None:
        """Code has got hold of an object's dictionary, and so needs no names."""
        if known := self._namespaces.get(id(_dict_of(value))):
            self.visit(names=[key for key in known[2] if isinstance(key, str)])

    def _note(self, name: tuple[str, bool]) -> None:
        if name not in self._names:
            self._names.add(name)
            self._stack += self._waiting.pop(name, ())

    def _enter(self, value: Any) -> None:
        kind: Any = type(value)
        stack = self._stack
        if len(self._seen) > _MAX_OBJECTS:
            return self._doubt(value)
        if kind is types.BuiltinFunctionType:
            return self._enter_builtin(value)
        is_class, is_function = issubclass(kind, type), kind is types.FunctionType
        module = (
            value.__globals__.get("__name__") if is_function else (value if is_class else kind).__module__
        )
        if str(module).startswith(purity.UNSEEN_MODULES) or (is_class and value in purity.SYMBOLIC):
            return None if is_class else stack.append(_attribute(value, "__wrapped__"))
        if is_class:
            return self._enter_class(value)
        if not (bases := purity.native_bases(kind)) <= purity.KNOWN:
            return None if hasattr(kind, "__members__") else self._doubt(value)
        if kind not in bases:
            self._instances.append((value, kind))
            stack.append(kind)
            for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
                members = [
                    k
                    for k, x in vars(base).items()
                    if type(x) is types.MemberDescriptorType and base not in bases
                ]
                self._enter_attributes(value, members)
        if (namespace := _dict_of(value)) is not None and (namespace or kind is not types.FunctionType):
            self._enter_namespace(namespace, value)
        if issubclass(kind, types.SimpleNamespace):
            # Its text and its equality are worked out in C.
            self._stack += [key for key in namespace if type(key) is str]
        self._enter_contents(value, kind)

    def _enter_contents(self, value: Any, kind: type) -> None:
        stack = self._stack
        if issubclass(kind, dict | list | set | collections.deque) and _length(value) > _MAX_OBJECTS:
            self._doubt(value)
        elif issubclass(kind, dict):
            self._mappings.append((value, copy := dict(dict.items(value))))
            stack += [*(key for key in copy if not isinstance(key, str | type)), *copy.values()]
            stack += [value.default_factory] if isinstance(value, collections.defaultdict) else []
        elif issubclass(kind, list | set | collections.deque):
            self._sequences.append((value, items := list(value)))
            stack += [item for item in items if type(item) is not str]
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
        elif kind is types.FunctionType:
            self._enter_attributes(
                value,
                ["__code__", *(name for name in ("__defaults__", "__kwdefaults__") if _get(value, name))],
            )
            stack += value.__closure__ or ()
        elif kind is types.CellType:
            self._enter_attributes(value, ["cell_contents"])
        elif issubclass(kind, threading.local):
            self._enter_result(threading.get_ident)
        elif kind is contextvars.ContextVar:
            self._enter_result(functools.partial(_current, value))
        elif issubclass(kind, weakref.ref):
            self._enter_result(value)
        elif kind is purity.CACHE:
            self._enter_result(functools.partial(_cache_size, value))
            stack += [
                x
                for x in gc.get_referents(value)
                if x is not vars(value)
                and type(x) is not type
                and type(x).__name__ != "_lru_list_elem"
                and not _is_link_table(x)
            ]
        elif issubclass(kind, purity.HOLDERS):
            stack += [x for x in gc.get_referents(value) if x is not _dict_of(value) and type(x) is not str]

    def _enter_class(self, kind: type) -> None:
        if kind in purity.native_bases(kind):
            return None if kind in purity.KNOWN or purity.is_pure(kind) else self._doubt(kind)
        self._stack += [
            base
            for base in kind.__bases__
            if base not in purity.native_bases(kind) or base.__module__ != "builtins"
        ]
        self._stack.append(type(kind))
        self._enter_namespace(_dict_of(kind), kind)

    def _enter_builtin(self, function: Any) -> None:
        owner = function.__self__
        if (
            function.__module__ is None
            and owner is not None
            and function.__qualname__.split(".")[0] != "_VariableFunctionsClass"
        ):
            self._stack.append(owner)
        elif not purity.is_pure(function):
            self._doubt(function)
        elif purity.is_getter(function):
            with contextlib.suppress(Exception):
                if isinstance(function(), purity.ATOMS):
                    self._enter_result(function)

    def _enter_namespace(self, namespace: dict[Any, Any], owner: Any) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace, owner, (copy := dict(namespace))
            is_module = issubclass(type(owner), types.ModuleType)
            for key, value in copy.items():
                if self._is_watched(owner, key, value):
                    self._stack.append(value)
                elif key != "__annotations__":
                    self._waiting[key, is_module].append(value)

    def _is_watched(self, owner: Any, key: Any, value: Any) -> bool:
        """Python calls special methods with no name in the code."""
        is_module = issubclass(type(owner), types.ModuleType)
        if (key, is_module) in self._names:
            return bool(key != "__annotations__")
        is_method = (
            type(value.__func__ if type(value) in (staticmethod, classmethod) else value)
            is types.FunctionType
        )
        return is_method and (is_module or isinstance(owner, type)) and str(key).startswith("__")

    def _enter_attributes(self, owner: Any, names: list[str]) -> None:
        for name in names:
            self._attributes.append((owner, name, value := _attribute(owner, name)))
            self._stack.append(value)

    def _enter_result(self, function: Callable[[], Any]) -> None:
        self._results.append((function, value := function()))
        self._stack.append(value)

    def changes(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """What has changed since: a dictionary or another object, a key or a name, and the two values."""
        copies = [*((namespace, copy) for namespace, _, copy in self._namespaces.values()), *self._mappings]
        for mapping, copy in copies:
            now = dict(dict.items(mapping))
            for key in [*copy, *(key for key in now if key not in copy)]:
                if not _is_same(old := copy.get(key, MISSING), new := now.get(key, MISSING)):
                    yield mapping, key, old, new
        for namespace, values in self._globals.values():
            yield from (
                (namespace, k, old, new)
                for k, old in values.items()
                if not _is_same(old, new := namespace.get(k, MISSING))
            )
        for sequence, items in self._sequences:
            if len(now_items := list(sequence)) != len(items) or not all(map(_is_same, now_items, items)):
                yield sequence, None, items, now_items
        yield from (
            (x, name, old, new)
            for x, name, old in self._attributes
            if not _is_same(old, new := _attribute(x, name))
        )
        yield from ((x, "__class__", old, type(x)) for x, old in self._instances if type(x) is not old)
        yield from ((call, (), old, new) for call, old in self._results if not _is_same(old, new := call()))

    def restore(self, changes: Iterable[tuple[Any, Any, Any, Any]]) -> None:
        for holder, key, old, new in changes:
            owner = self._namespaces.get(id(holder), (None, None))[1]
            if isinstance(new, types.ModuleType):
                continue
            if isinstance(owner, type):
                type.__delattr__(owner, key) if old is MISSING else type.__setattr__(owner, key, old)
            elif isinstance(holder, dict):
                base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
                base.pop(holder, key, None) if old is MISSING else base.__setitem__(holder, key, old)
            elif key is None:
                holder.clear()
                holder.update(old) if isinstance(holder, set) else holder.extend(old)
            elif key != ():
                object.__delattr__(holder, key) if old is MISSING else object.__setattr__(holder, key, old)
            elif getattr(holder, "func", None) is _cache_size:
                holder.args[0].cache_clear()

    def guards(self) -> Guards:
        """On the state as it is now."""
        guards = Guards()
        for namespace, owner, _ in self._namespaces.values():
            guards.dictionary(
                namespace, {key for key, value in namespace.items() if self._is_watched(owner, key, value)}
            )
        for mapping, _ in self._mappings:
            guards.dictionary(mapping)
            if isinstance(mapping, collections.OrderedDict) and len(mapping) > 1:
                guards.items(mapping)
        for namespace, values in self._globals.values():
            guards.entries(namespace, set(values))
        for sequence, _ in self._sequences:
            guards.items(sequence)
        for instance, _ in self._instances:
            guards.instance(instance)
        for owner, name, value in self._attributes:
            guards.result(functools.partial(_lacks, owner, name)) if value is MISSING else guards.attribute(
                owner, name
            )
        for function, _ in self._results:
            guards.result(function)
        return guards


def _dict_of(value: Any) -> Any:
    if isinstance(value, type):
        return gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]
    if issubclass(type(value), threading.local):
        return value.__dict__
    return _get(value, "__dict__") if type(value).__dictoffset__ else None


def _length(container: Any) -> int:
    return dict.__len__(container) if isinstance(container, dict) else len(container)


def _current(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _is_link_table(value: Any) -> bool:
    """A bounded cache lists its results among its referents too."""
    return type(value) is dict and any(type(link).__name__ == "_lru_list_elem" for link in value.values())
