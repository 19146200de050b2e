"""Symbolic sizes: their spelling on the tape, and the shapes for which a recording holds."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from anfora._native import Error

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


class Sizes:
    """Makes symbols of the inputs' sizes. PyTorch adds a guard for each test of them."""

    def __init__(self, varying_axes: Sequence[Sequence[bool]]) -> None:
        self._varying_axes = varying_axes
        self.environment = ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self.hints: dict[str, int] = {}
        self._shapes: list[list[Any]] = []

    def symbolic(self, shape: Sequence[int]) -> list[Any]:
        """The next input's shape. Sizes 0 and 1 stay as they are, since they broadcast differently."""
        axes = zip(shape, self._varying_axes[len(self._shapes)], strict=True)
        self._shapes.append([self._symbol(size) if varies and size > 1 else size for size, varies in axes])
        return self._shapes[-1]

    def _symbol(self, size: int) -> Any:
        source = ConstantSource(f"size{len(self.hints)}")
        symbol = self.environment.create_symbol(size, source, DimDynamic.DYNAMIC)
        self.hints[str(symbol)] = size
        return self.environment.create_symintnode(symbol, hint=size, source=source)

    def bind(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
        """The symbols' values for inputs of these shapes, if the recording holds for them too."""
        values = {}
        for captured, shape in zip(self._shapes, shapes, strict=True):
            for symbol, size in zip(captured, shape, strict=True):
                if size != symbol if isinstance(symbol, int) else size < 2:
                    return None
                if not isinstance(symbol, int):
                    values[symbol.node._expr] = sympy.Integer(size)
        holds = all(condition.xreplace(values) == sympy.true for condition in self._conditions)
        return tuple(map(int, values.values())) if holds else None

    def evaluate(self, size: Size, values: Sequence[int]) -> int:
        named = dict(zip(self.hints, values, strict=True))
        return int(
            size._expression.xreplace(
                {s: sympy.Integer(named[str(s)]) for s in size._expression.free_symbols}
            )
        )

    @functools.cached_property
    def _conditions(self) -> set[Any]:
        environment = self.environment
        conditions = {guard.expr for guard in environment.guards}
        conditions.update(sympy.Eq(*pair) for pair in environment.replacements.items())
        for checks in environment.deferred_runtime_asserts.values():
            conditions.update(check.expr for check in checks)
        return conditions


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
