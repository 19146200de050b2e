"""Which of the objects and functions that are written in C are known to keep no state of their own."""

import collections
import contextvars
import functools
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from anfora.torch import _private

_HEAP_TYPE = 1 << 9

# Nothing that is reached through these can change.
_ATOMS: Any = (
    types.NoneType, bool, int, float, complex, str, bytes, range, re.Pattern, types.EllipsisType,
    types.NotImplementedType, types.CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.ClassMethodDescriptorType, type(vars(collections.namedtuple("Row", "field"))["field"]),
    type(threading.Lock()), type(threading.RLock()), np.generic, np.dtype, np.ufunc, type(np.sum),
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo,
    _private.OpOverload, _private.OpOverloadPacket, _private.DispatchKeySet, type(_private.VariableFunctions),
    type(vars(_private.DispatchKeySet).get("has")), type(sys.version_info),
)  # fmt: skip
# These hold other objects, always the same ones.
HOLDERS: Any = (
    tuple, frozenset, slice, types.MethodType, types.MethodWrapperType, types.MappingProxyType, property,
    staticmethod, classmethod, functools.partial, type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
CACHE = type(functools.lru_cache(print))
# The snapshot knows all the state of these.
KNOWN = {
    object, dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque, str, int,
    float, types.SimpleNamespace, types.ModuleType, types.FunctionType, types.CellType, threading.local,
    contextvars.ContextVar, weakref.ref, _private.TensorBase, CACHE, *HOLDERS,
}  # fmt: skip

# Once Dynamo has run, each new `nn.Module` enters a table there, which leads to all the others.
MODULE_REGISTRY = "torch._dynamo.mutation_guard"
# Their state is no part of what the code computes: Anfora's own, and that behind operators and symbols.
UNSEEN_MODULES = (
    *(f"anfora.torch.{name}" for name in ("_record", "_run", "_skip", "_state", "_tape")),
    *(f"anfora.torch.{name}" for name in ("_compiled", "_module", "_distributed")),
    "torch._ops", "torch._library", "torch.autograd.profiler", "torch.fx.experimental", "torch.utils._sympy",
    "sympy", MODULE_REGISTRY,
)  # fmt: skip
SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)

_PURE_MODULES = {
    "builtins", "math", "cmath", "operator", "functools", "itertools", "collections", "abc", "types", "re",
    "sre", "typing", "weakref", "contextvars", "thread", "heapq", "bisect", "struct", "json", "decimal",
    "numpy",
}  # fmt: skip
_IMPURE = {
    "print", "open", "input", "exec", "eval", "globals", "locals", "dir", "breakpoint", "__import__",
    "__lazy_import__", "attrgetter", "methodcaller", "start_new_thread", "fromfile",
}  # fmt: skip
_OPERATORS = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special", "torch._C._sparse")
# The guards on PyTorch's global state cover these.
_COVERED = re.compile(
    r"autocast|grad_enabled|torch_function|torch_dispatch|_log_api|_parse_to|_infer_size|functorch|dead_wrapper"
    r"|set_eval_frame|_group_tensors|_(cuda|accelerator|xpu|mps)_(get|is|has)|^(intern|exc_info|getrecursionlimit|apply)$"
)
_GETTER = re.compile(r"_?(is|has|get|are|len)_")
# These choose among PyTorch's kernels, and `sdpa_kernel` and `cudnn.flags` set them for a while.
_KERNEL_FLAG = re.compile(r"(_cuda)?_([gs])et_(cudnn|cublas|mkldnn|onednn|fp32|float32|(\w+_)?sdp)_")
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
_CHANGING = ("random", "time", "datetime", "uuid", "urandom", "Generator")


@functools.lru_cache(maxsize=4096)
def native_bases(kind: Any) -> frozenset[type]:
    def is_native(base: type) -> bool:
        methods = (
            x
            for x in vars(base).values()
            if isinstance(x, types.MethodDescriptorType | types.WrapperDescriptorType)
        )
        return not base.__flags__ & _HEAP_TYPE or any(method.__objclass__ is base for method in methods)

    return frozenset(base for base in kind.__mro__ if is_native(base) and base.__module__ != "typing")


def is_atom(kind: type) -> bool:
    """A number or a string of the user's own class may have attributes."""
    return issubclass(kind, _ATOMS) and not (kind.__dictoffset__ and issubclass(kind, int | float | str))


def is_pure(function: Any) -> bool:
    """For a function or a class. A method's object is judged by itself."""
    module, name = function.__module__ or "", function.__name__
    package = module.split(".")[0].lstrip("_")
    if package in ("torch", "pybind11_builtins") and isinstance(function, type):
        return "Event" not in name and "Stream" not in name
    if (
        module in _OPERATORS
        or function.__qualname__.startswith("TensorBase.")
        or getattr(_private.VariableFunctions, name, None) is function
    ):
        return bool(name != "from_file")
    if package in ("torch", "sys"):
        return bool(_COVERED.search(name) or is_getter(function))
    return package in _PURE_MODULES and name not in _IMPURE and "random" not in module


def is_getter(function: Any) -> bool:
    """Whether it may give one of PyTorch's settings."""
    return (function.__module__ or "").startswith("torch") and bool(_GETTER.match(function.__name__))


def sets_kernel_flag(function: Any) -> bool:
    match = _KERNEL_FLAG.match(function.__name__)
    return bool(match and match[2] == "s" and function.__module__ == "torch._C")


@functools.cache
def _flag_getters() -> list[Callable[[], Any]]:
    names = [name for name in dir(torch._C) if (match := _KERNEL_FLAG.match(name)) and match[2] == "g"]
    getters = [getattr(torch._C, name) for name in names]
    return getters + [functools.partial(_private.get_fp32_precision_getter, *key) for key in _PRECISIONS]


def kernel_flags() -> str:
    """All that such a function could change, as one object for each state."""

    def read(getter: Callable[[], Any]) -> Any:
        try:
            return getter()
        except (TypeError, RuntimeError):
            # It takes arguments, or the old and the new settings for TF32 disagree.
            return None

    return sys.intern(repr(list(map(read, _flag_getters()))))


def is_changing(value: Any) -> bool:
    """Whether it is there to give something else each time: a random generator, a clock or an iterator."""
    named = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
    words = f"{named.__module__}.{named.__name__}".replace("_", ".").split(".")
    return isinstance(value, Iterator) or any(word in words for word in _CHANGING)
