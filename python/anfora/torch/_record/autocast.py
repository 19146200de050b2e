"""The operators that are recorded whole, though CUDA's autocast acts only on their parts."""

from typing import Any

import torch

from anfora.torch import _private
from anfora.torch._tape.operators import Aten

_IN_FLOAT32 = ("cross_entropy_loss", "nll_loss_nd", "square")
_IN_HALVES = ("conv1d.padding", "conv2d.padding", "conv3d.padding", "linalg_matmul.default")


def type_of_parts(operator: Aten) -> torch.dtype | None:
    if operator.writes or not operator.is_composite:
        return None
    if operator.name in _IN_HALVES:
        return torch.get_autocast_dtype("cuda")
    is_resize = "upsample" in operator.name and _private.has_kernel(
        f"aten::{operator.base_name}", "AutocastCUDA"
    )
    return torch.float32 if is_resize or operator.base_name in _IN_FLOAT32 else None


def cast(x: Any, dtype: torch.dtype) -> Any:
    is_cast = isinstance(x, torch.Tensor) and x.is_cuda and x.is_floating_point()
    return x.to(dtype) if is_cast and x.dtype not in (dtype, torch.float64) else x
