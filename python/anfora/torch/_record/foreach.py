"""Records an operator on lists of tensors as one call for each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch._tape.operators import Aten


def _of_one(name: str) -> Callable[..., Any] | None:
    base, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    match base:
        case "norm":
            return lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype)
        case "maximum" | "minimum":
            return getattr(Tensor, {"maximum": "clamp_min", "minimum": "clamp_max"}[base] + suffix)  # type: ignore[no-any-return]
        case "addcmul" | "addcdiv":
            return lambda x, a, b, value=1: getattr(x, name)(a, b, value=value)
        case "pow" if not suffix:
            return torch.pow
    return getattr(Tensor, name, None)


def for_each(operator: Aten, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Needs the recording active."""
    function = _of_one(operator.overload.overloadpacket.__name__.removeprefix("_foreach_"))
    lengths = {len(x) for x in args if isinstance(x, list | tuple)}
    has_table = operator.base_name.startswith("_foreach_addc") and operator.name.endswith(".Tensor")
    if function is None or len(lengths) != 1 or 0 in lengths or has_table or "out" in kwargs:
        return NotImplemented
    results = [
        function(*[x[at] if isinstance(x, list | tuple) else x for x in args], **kwargs)
        for at in range(min(lengths))
    ]
    return None if operator.writes else results
