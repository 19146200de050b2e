"""All the Python state that some code could read or write, as it was before the code could reach it.

Code reaches an attribute only by its name, so attributes are followed as their names come up. The items of
containers are all followed.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import importlib.util
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from anfora._native import Guards
from anfora.torch._state import purity
from anfora.torch._state.copies import MISSING, Copies, Namespace, attribute_of, misses_of
from anfora.torch._state.lines import Line

_MAX_OBJECTS = 100_000
INSTALLED = sys.prefix, sys.base_prefix, "<frozen"
# A model has many of these, and an attribute that one lacks is an error to read.
_SELDOM_ADORNED = types.FunctionType, collections.OrderedDict, staticmethod, classmethod
# From Python 3.14 on these work out `__annotations__`, and a class's holds all its attributes.
_ANNOTATORS = "__annotate__", "__annotate_func__"


class Snapshot:
    """`doubt` hears of each object whose state cannot be known."""

    def __init__(self, doubt: Callable[[Any], None]) -> None:
        self._doubt, self.copies = doubt, Copies()
        self.tensors: list[Tensor] = []
        self.functions: list[types.FunctionType] = []
        self._seen: dict[int, Any] = {id(sys.modules): sys.modules, id(MISSING): MISSING}
        self._stack: list[Any] = []
        self._codes: set[int] = set()
        # Each name that has come up, with whether it serves for a module too. Mere text does not.
        self._names: set[tuple[str, bool]] = set()
        # The values of the attributes whose names have not come up.
        self._waiting: dict[tuple[str, bool], list[Any]] = collections.defaultdict(list)

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen or purity.is_atom(type(value))

    def has_code(self, code: types.CodeType) -> bool:
        """Whether it is that of a function that has been reached, or is defined in one."""
        return id(code) in self._codes

    def guards(self) -> Guards:
        return self.copies.guards(self._is_watched)

    def visit(self, values: Iterable[Any] = (), names: Iterable[str] = ()) -> None:
        self._stack += values
        for name in names:
            self._note((name, False))
            self._note((name, True))
        while self._stack:
            if type(value := self._stack.pop()) is str:
                # It may name an attribute.
                self._note((value, False))
            elif not self.knows(value):
                self._seen[id(value)] = value
                self._enter(value)

    def visit_line(self, line: Line, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        for path in line.globals:
            _ = self._visit_path(namespace, path) or self._visit_path(builtins, path)
        for module, *attributes in line.imports:
            # A script may try a relative import, and catch the error.
            with contextlib.suppress(ImportError):
                absolute = importlib.util.resolve_name(module, namespace.get("__package__"))
                self._visit_path(sys.modules, [absolute, *attributes])
        self.visit(line.texts, line.names)

    def _visit_path(self, entries: dict[str, Any], path: Sequence[str]) -> bool:
        """Follows a name, and the attributes after it while they are modules'. False if it is not there.

        The rest of those modules stays out of reach.
        """
        copy = self.copies.globals.setdefault(id(entries), Namespace(entries, None, {})).copy
        value = copy.setdefault(path[0], entries.get(path[0], MISSING))
        if not (len(path) > 1 and _is_module(value) and self._visit_path(_dict_of(value), path[1:])):
            self.visit([value])
        return value is not MISSING

    def open(self, value: Any) -> None:
        """Code has got hold of an object's dictionary, and so needs no names."""
        if known := self.copies.namespaces.get(id(_dict_of(value))):
            self.visit(names=[key for key in known.copy if isinstance(key, str)])

    def _note(self, name: tuple[str, bool]) -> None:
        if name not in self._names and name[0] != "__annotations__":
            self._names.add(name)
            self._stack += self._waiting.pop(name, ())

    def _enter(self, value: Any) -> None:
        kind: Any = type(value)
        is_class = issubclass(kind, type)
        if len(self._seen) > _MAX_OBJECTS:
            self._doubt(value)
        elif kind is types.BuiltinFunctionType:
            self._enter_builtin(value)
        elif _module_of(value).startswith(purity.UNSEEN_MODULES) or (is_class and value in purity.SYMBOLIC):
            self._stack += [] if is_class else [attribute_of(value, "__wrapped__")]
        elif is_class:
            # An enumeration from C++ is a constant.
            if not (kind.__name__ == "pybind11_type" and "__entries" in _dict_of(value)):
                self._enter_class(value)
        elif purity.native_bases(kind) <= purity.KNOWN:
            self._enter_instance(value, kind)
            self._enter_contents(value, kind)
        # An enumeration from C++ is a constant.
        elif not hasattr(kind, "__members__"):
            self._doubt(value)

    def _enter_instance(self, value: Any, kind: Any) -> None:
        native = purity.native_bases(kind)
        if kind not in native:
            # A tensor's class is guarded with its shape.
            self.copies.classes += [] if issubclass(kind, Tensor) else [(value, kind)]
            self._stack.append(kind)
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            slots = [name for name, x in vars(base).items() if type(x) is types.MemberDescriptorType]
            self._enter_attributes(value, [] if base in native else slots)
        if (entries := _dict_of(value)) is not None and (entries or kind not in _SELDOM_ADORNED):
            self._enter_namespace(entries, value)
        if issubclass(kind, types.SimpleNamespace):
            # Its text and its equality are worked out in C.
            self._stack += [key for key in entries if type(key) is str]

    def _enter_contents(self, value: Any, kind: type) -> None:
        stack = self._stack
        if issubclass(kind, dict | list | set | collections.deque) and _length(value) > _MAX_OBJECTS:
            self._doubt(value)
        elif issubclass(kind, dict):
            self.copies.mappings.append((value, copy := dict(dict.items(value))))
            stack += [*filter(_is_followed, copy), *copy.values()]
            stack += [value.default_factory] if isinstance(value, collections.defaultdict) else []
        elif issubclass(kind, list | set | collections.deque):
            self.copies.sequences.append((value, items := list(value)))
            stack += [item for item in items if type(item) is not str]
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
        elif kind is types.FunctionType:
            parts = [
                name for name in ("__code__", "__defaults__", "__kwdefaults__") if attribute_of(value, name)
            ]
            self.functions.append(value)
            self._enter_code(value.__code__)
            # These are replaced where a user's file is loaded again.
            if value.__code__.co_filename.startswith(INSTALLED):
                stack += [attribute_of(value, name) for name in parts]
            else:
                self._enter_attributes(value, parts)
            stack += value.__closure__ or ()
        elif kind is types.CellType:
            self._enter_attributes(value, ["cell_contents"])
        elif issubclass(kind, threading.local):
            self._enter_result(threading.get_ident)
        elif kind is contextvars.ContextVar:
            self._enter_result(functools.partial(_current, value))
        elif issubclass(kind, weakref.ref):
            self._enter_result(value)
        # `typing`'s caches only spare it work, and lead to every class in any library's annotations.
        elif kind is purity.CACHE and value.__module__ != "typing":
            self._enter_result(functools.partial(misses_of, value))
            stack += [x for x in gc.get_referents(value) if x is not vars(value) and not _is_link_table(x)]
        elif issubclass(kind, purity.HOLDERS):
            stack += [x for x in gc.get_referents(value) if x is not _dict_of(value) and type(x) is not str]

    def _enter_code(self, code: types.CodeType) -> None:
        self._codes.add(id(code))
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._enter_code(inner)

    def _enter_class(self, kind: Any) -> None:
        if kind not in purity.native_bases(kind):
            self._stack += [type(kind), *(base for base in kind.__bases__ if base.__module__ != "builtins")]
            self._enter_namespace(_dict_of(kind), kind)
        elif not (kind in purity.KNOWN or purity.is_pure(kind)):
            self._doubt(kind)

    def _enter_builtin(self, function: Any) -> None:
        is_method = function.__module__ is None and function.__self__ is not None
        if is_method and not function.__qualname__.startswith("_VariableFunctionsClass."):
            self._stack.append(function.__self__)
        elif purity.sets_kernel_flag(function):
            # Only the first sees them as they were.
            if all(known is not purity.kernel_flags for known, _ in self.copies.results):
                self._enter_result(purity.kernel_flags)
        elif not purity.is_pure(function):
            self._doubt(function)
        elif purity.is_getter(function):
            with contextlib.suppress(Exception):
                if purity.is_atom(type(function())):
                    self._enter_result(function)

    def _enter_namespace(self, entries: dict[Any, Any], owner: Any) -> None:
        if id(entries) not in self.copies.namespaces:
            self.copies.namespaces[id(entries)] = Namespace(entries, owner, copy := dict(entries))
            for key, value in copy.items():
                is_watched = self._is_watched(owner, key, value)
                (self._stack if is_watched else self._waiting[key, _is_module(owner)]).append(value)

    def _is_watched(self, owner: Any, key: Any, value: Any) -> bool:
        """Python calls special methods with no name in the code."""
        if (key, _is_module(owner)) in self._names:
            return True
        if key in _ANNOTATORS:
            return False
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        is_special = type(function) is types.FunctionType and str(key).startswith("__")
        return is_special and issubclass(type(owner), type | types.ModuleType)

    def _enter_attributes(self, owner: Any, names: list[str]) -> None:
        for name in names:
            self.copies.attributes.append((owner, name, value := attribute_of(owner, name)))
            self._stack.append(value)

    def _enter_result(self, function: Callable[[], Any]) -> None:
        self.copies.results.append((function, value := function()))
        self._stack.append(value)


def _is_followed(key: Any) -> bool:
    """Libraries keep tables by class, which would lead to all their classes."""
    if not isinstance(key, type):
        return type(key) is not str
    file = getattr(sys.modules.get(key.__module__), "__file__", None) or ""
    return key.__module__ == "__main__" or bool(file and not file.startswith(INSTALLED))


def _is_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType)


def _module_of(value: Any) -> str:
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def _dict_of(value: Any) -> Any:
    if issubclass(type(value), type):
        return gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]
    if issubclass(type(value), threading.local):
        return value.__dict__
    try:
        return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None
    except AttributeError:
        # Python 3.12's `TypeVar` has a dictionary that it does not show.
        return None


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
