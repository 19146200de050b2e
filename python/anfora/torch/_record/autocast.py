"""The operators that are recorded whole, though autocast acts only on their parts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.operators import Aten

_IN_FLOAT32 = {
    "cpu": ("nll_loss_nd",),
    "cuda": ("cross_entropy_loss", "nll_loss_nd", "square", "trace", "mvlgamma"),
}
_IN_WIDEST = {"cuda": ("_unsafe_masked_index_put_accumulate",)}
_IN_HALVES = ("conv1d.padding", "conv2d.padding", "conv3d.padding", "linalg_matmul.default")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")


@functools.cache
def has_acted(name: str, device: str) -> bool:
    """Whether autocast has a rule for an operator itself. It then leaves the operator's parts alone."""
    return bool(_private.has_kernel(f"aten::{name.removesuffix('.default')}", f"Autocast{device.upper()}"))


def types_for(operator: Aten, args: Sequence[Any], device: str) -> list[torch.dtype | None] | None:
    """What autocast on a device would make of each argument, if it has not yet acted."""
    if operator.writes:
        return None
    if operator.base_name in RECURRENT:
        return _of_recurrent(operator, args, device)
    is_resize = (
        "upsample" in operator.name and operator.is_composite and has_acted(operator.base_name, device)
    )
    is_widened = operator.base_name in _IN_WIDEST.get(device, ()) and any(
        x.dtype == torch.float32 for x in tensors_in(args)
    )
    if is_resize or is_widened or operator.base_name in _IN_FLOAT32.get(device, ()):
        return [torch.float32] * len(args)
    return [torch.get_autocast_dtype(device)] * len(args) if operator.name in _IN_HALVES else None


def _of_recurrent(operator: Aten, args: Sequence[Any], device: str) -> list[torch.dtype | None]:
    half = torch.get_autocast_dtype(device)
    if device == "cuda":
        # cuDNN's layers get `f16`, whatever autocast's own type is.
        return [torch.float16 if torch.backends.cudnn.enabled else half] * len(args)
    state = args[2 if operator.name.endswith(".data") else 1]
    states = tensors_in([state])
    has_projection = states[0].shape[-1] != states[-1].shape[-1]
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    # Unless oneDNN runs the whole layer, autocast acts on its matmuls alone.
    is_fused = operator.name == "lstm.input" and has_onednn and not has_projection
    return [half if is_fused or x is not state else None for x in args]


def cast(x: Any, dtype: torch.dtype | None, device: str) -> Any:
    if isinstance(x, list | tuple):
        return [cast(item, dtype, device) for item in x]
    is_cast = isinstance(x, Tensor) and x.device.type == device and x.is_floating_point()
    return x.to(dtype) if dtype and is_cast and x.dtype not in (dtype, torch.float64) else x
