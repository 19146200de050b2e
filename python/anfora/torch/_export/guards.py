"""The guards that PyTorch has put on symbolic sizes, in the text form, for the file to check."""

import functools
from typing import Any

import sympy  # type: ignore[import-untyped]

from anfora.torch._tape.sizes import Sizes, _spell


def size_guards(sizes: Sizes) -> list[tuple[str, str]]:
    """The guards that the inputs' types do not imply, in words and as a size that must not be negative."""
    conditions = {sizes.environment.replace(condition) for condition in sizes._conditions}
    return sorted((f"`{condition}`", _margin(condition)) for condition in conditions - {sympy.true})


def _margin(condition: Any) -> str:
    """A size that is negative just where the condition fails."""
    if isinstance(condition, sympy.And | sympy.Or):
        join = "min" if isinstance(condition, sympy.And) else "max"
        return functools.reduce(lambda a, b: f"{join}({a}, {b})", map(_margin, condition.args))
    up, down = _text(_spell(condition.lhs - condition.rhs)), _text(_spell(condition.rhs - condition.lhs))
    margins = {
        ">=": up, ">": f"{up} - 1", "<=": down, "<": f"{down} - 1",
        "==": f"min({up}, {down})", "!=": f"max({up}, {down}) - 1",
    }  # fmt: skip
    return margins[condition.rel_op]


def _text(size: Any) -> str:
    """A size from the tape, in the text form."""
    if not isinstance(size, list):
        return str(size)
    function, a, b = size[0], _text(size[1]), _text(size[2])
    return f"sub({a}, mul(div({a}, {b}), {b}))" if function == "mod" else f"{function}({a}, {b})"
