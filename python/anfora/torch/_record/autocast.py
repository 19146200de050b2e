"""The operators that are recorded whole, though autocast acts only on their parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.operators import Aten

_IN_FLOAT32 = {"cpu": ("nll_loss_nd",), "cuda": ("cross_entropy_loss", "nll_loss_nd", "square")}
_IN_HALVES = ("conv1d.padding", "conv2d.padding", "conv3d.padding", "linalg_matmul.default")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")


def types_for(operator: Aten, args: Sequence[Any], device: str) -> list[torch.dtype | None] | None:
    """What autocast on a device would make of each argument, if it has not yet acted."""
    if operator.writes or not operator.is_composite:
        return None
    half = torch.get_autocast_dtype(device)
    if operator.base_name in RECURRENT:
        state = args[2 if operator.name.endswith(".data") else 1]
        keeps_state = not _is_fused(operator, args[0], tensors_in([state]))
        return [None if x is state and keeps_state else half for x in args]
    is_resize = "upsample" in operator.name and _private.has_kernel(
        f"aten::{operator.base_name}", f"Autocast{device.upper()}"
    )
    if is_resize or operator.base_name in _IN_FLOAT32.get(device, ()):
        return [torch.float32] * len(args)
    return [half] * len(args) if operator.name in _IN_HALVES else None


def _is_fused(operator: Aten, x: Tensor, states: list[Tensor]) -> bool:
    """Whether cuDNN or oneDNN runs a whole recurrent layer. Otherwise autocast acts on its matmuls alone."""
    if x.is_cuda:
        return bool(torch.backends.cudnn.enabled)
    has_projection = states[0].shape[-1] != states[-1].shape[-1]
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(operator.name == "lstm.input" and has_onednn and not has_projection)


def cast(x: Any, dtype: torch.dtype | None, device: str) -> Any:
    if isinstance(x, list | tuple):
        return [cast(item, dtype, device) for item in x]
    is_cast = isinstance(x, Tensor) and x.device.type == device and x.is_floating_point()
    return x.to(dtype) if dtype and is_cast and x.dtype not in (dtype, torch.float64) else x
