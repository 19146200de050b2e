"""Symbolic sizes: their spelling on the tape, and the shapes for which a recording holds."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from anfora._native import Error
from anfora.torch import _private

_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "FloorDiv": "div", "CleanDiv": "div",
    "Mod": "mod", "PythonMod": "mod", "Min": "min", "Max": "max",
}  # fmt: skip


class Size:
    """A symbolic size that can be a key, as PyTorch's own cannot."""

    def __init__(self, size: torch.SymInt) -> None:
        self._size, self._expression = size, size.node.expr

    def __hash__(self) -> int:
        return hash(self._expression)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._expression == other._expression

    def symbolic(self) -> torch.SymInt:
        return self._size

    @staticmethod
    def frozen(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(Size.frozen, value))
        return Size(value) if isinstance(value, torch.SymInt) else value


class _FromData(_private.ConstantSource):  # type: ignore[misc]
    def is_ephemeral(self) -> bool:
        """Of two symbols that PyTorch finds to be equal, it keeps the one of an input."""
        return True


class _Environment(_private.ShapeEnv):  # type: ignore[misc]
    def _get_user_frame(self) -> None:
        """It serves only PyTorch's logs, and its search imports 400 modules."""


class Sizes:
    """Makes symbols of the inputs' sizes. PyTorch adds a guard for each test of them."""

    def __init__(self, varying_axes: Sequence[Sequence[bool]]) -> None:
        self._varying_axes = varying_axes
        self.environment = _Environment(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self.hints: dict[str, int] = {}
        # The hints of the symbols that come from data.
        self.lengths: dict[str, int] = {}
        self._made, self._repeated = list[Any](), list[Any]()
        self._shapes: list[list[Any]] = []

    def symbolic(self, shape: Sequence[int]) -> list[Any]:
        """The next input's shape. Sizes 0 and 1 stay as they are, since they broadcast differently."""
        axes = zip(shape, self._varying_axes[len(self._shapes)], strict=True)
        self._shapes.append([self._symbol(size) if varies and size > 1 else size for size, varies in axes])
        return self._shapes[-1]

    def _symbol(self, size: int) -> Any:
        source = _private.ConstantSource(f"size{len(self.hints)}")
        symbol = self.environment.create_symbol(size, source, _private.DimDynamic.DYNAMIC)
        self.hints[str(symbol)] = size
        return self.environment.create_symintnode(symbol, hint=size, source=source)

    def length(self, likely: int) -> Any:
        """A symbol that the program defines. Its hint is never 0 or 1, so the code takes its usual path."""
        if self._repeated:
            return self._repeated.pop()
        environment, source, hint = self.environment, _FromData(f"length{len(self.lengths)}"), max(likely, 2)
        # An input's symbol is taken to be 2 or more, with no guard.
        symbol = environment.create_unspecified_symbol(hint, source, _private.DimDynamic.DYNAMIC)
        environment.constrain_symbol_range(symbol, 0, sys.maxsize - 1)
        self.lengths[str(symbol)] = hint
        self._made.append(environment.create_symintnode(symbol, hint=hint, source=source))
        return self._made[-1]

    def repeat_lengths(self) -> None:
        """Has a second call get the same symbols."""
        self._repeated = self._made[::-1]

    @staticmethod
    def for_any_size(has_lengths: bool) -> Any:
        """A context in which PyTorch's own code does not ask whether a length is 0 or 1."""
        return (
            _private.shape_config.patch(backed_size_oblivious=True)
            if has_lengths
            else contextlib.nullcontext()
        )

    def _is_from_data(self, expression: Any) -> bool:
        return any(str(symbol) in self.lengths for symbol in expression.free_symbols)

    def has_length(self, sizes: Iterable[Any]) -> bool:
        return any(isinstance(size, torch.SymInt) and self._is_from_data(size.node.expr) for size in sizes)

    def require_several(self, sizes: Iterable[Any]) -> None:
        """Adds a guard that none of these sizes is 0 or 1, if it comes from data."""
        for size in sizes:
            if self.has_length([size]):
                bool(size > 1)

    def guards_on_lengths(self) -> list[tuple[str, Any]]:
        """Those that only the program can check."""
        return self.margins(filter(self._is_from_data, self._conditions()))

    @functools.cached_property
    def guards_on_inputs(self) -> list[Any]:
        return [condition for condition in self._conditions() if not self._is_from_data(condition)]

    def margins(self, conditions: Iterable[Any]) -> list[tuple[str, Any]]:
        """Those that the types do not imply, each in words and as a size that must not be negative."""
        remaining = set(map(self.environment.replace, conditions)) - {sympy.true}
        return sorted(
            ((f"`{condition}`", _margin(condition)) for condition in remaining), key=lambda it: it[0]
        )

    def bind(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
        """The symbols' values for inputs of these shapes, if the recording holds for them too."""
        values = {}
        for captured, shape in zip(self._shapes, shapes, strict=True):
            for symbol, size in zip(captured, shape, strict=True):
                if size != symbol if isinstance(symbol, int) else size < 2:
                    return None
                if not isinstance(symbol, int):
                    values[symbol.node._expr] = sympy.Integer(size)
        holds = all(condition.xreplace(values) == sympy.true for condition in self.guards_on_inputs)
        return tuple(map(int, values.values())) if holds else None

    def evaluate(self, size: Size, values: Sequence[int]) -> int:
        named = dict(zip(self.hints, values, strict=True))
        return int(
            size._expression.xreplace(
                {s: sympy.Integer(named[str(s)]) for s in size._expression.free_symbols}
            )
        )

    def _conditions(self) -> set[Any]:
        environment = self.environment
        conditions = {guard.expr for guard in environment.guards}
        conditions.update(sympy.Eq(*pair) for pair in environment.replacements.items())
        for checks in environment.deferred_runtime_asserts.values():
            conditions.update(check.expr for check in checks)
        return conditions


def _margin(condition: Any) -> Any:
    """A size that is negative just where the condition fails."""
    if isinstance(condition, sympy.And | sympy.Or):
        join = "min" if isinstance(condition, sympy.And) else "max"
        return functools.reduce(lambda a, b: [join, a, b], map(_margin, condition.args))
    up, down = _spell(condition.lhs - condition.rhs), _spell(condition.rhs - condition.lhs)
    margins = {
        ">=": up, ">": ["add", up, -1], "<=": down, "<": ["add", down, -1],
        "==": ["min", up, down], "!=": ["add", ["max", up, down], -1],
    }  # fmt: skip
    return margins[condition.rel_op]


def spell(size: int | torch.SymInt) -> Any:
    """A size in the tape's JSON. What PyTorch has learnt about its symbols by now is applied."""
    return size if isinstance(size, int) else _spell(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _spell(expression: Any) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return str(expression)
    name, operands = type(expression).__name__, expression.args
    if name in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
        name, operands = "Mul", [operands[0]] * int(operands[1])
    if name not in _FUNCTIONS:
        raise Error(f"the size {expression} is not supported")
    return functools.reduce(lambda a, b: [_FUNCTIONS[name], a, b], map(_spell, operands))
