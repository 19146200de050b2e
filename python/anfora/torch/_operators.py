"""What the recorder needs to know of PyTorch's operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from anfora._native import supports_aten
from anfora.torch._decompositions import DECOMPOSITIONS

aten = torch.ops.aten


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _recurrent_results(x: Tensor, first: Any, *settings: Any) -> tuple[Tensor, ...]:
    """PyTorch would unroll the layers to find these shapes, which is slow and pins the length."""
    *_, bidirectional, batch_first = settings
    states = tensors_in(first)
    outer = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    outputs = x.new_empty((*outer, states[0].shape[-1] * (2 if bidirectional else 1)))
    return outputs.transpose(0, 1) if batch_first else outputs, *(x.new_empty(s.shape) for s in states)


def _batch_norm_result(*args: Any) -> Any:
    """The momentum may be a tensor here."""
    return aten.batch_norm.default(*args[:6], 0.0, *args[7:])


def _ctc_loss_result(scores: Tensor, *others: Any) -> Tensor:
    """PyTorch would read the lengths."""
    is_reduced = len(others) < 5 or others[4] != 0
    return scores.new_empty(() if is_reduced else scores.shape[1:-1])


def _convolution_gradients(dy: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    """Versions of PyTorch differ on whether a gradient that was not asked for is `None`."""
    gradients = aten.convolution_backward.default(dy, x, weight, [dy.shape[1]], *settings[1:-1], [True] * 3)
    return tuple(g if is_wanted else None for g, is_wanted in zip(gradients, settings[-1], strict=True))


_SHORTCUTS: dict[OpOverload, Callable[..., Any]] = {
    aten.lstm.input: _recurrent_results,
    aten.gru.input: _recurrent_results,
    aten.rnn_tanh.input: _recurrent_results,
    aten.rnn_relu.input: _recurrent_results,
    aten.batch_norm.default: _batch_norm_result,
    aten.ctc_loss.IntList: _ctc_loss_result,
    aten.ctc_loss.Tensor: _ctc_loss_result,
    aten.convolution_backward.default: _convolution_gradients,
    aten._is_all_true.default: aten.all.default,
}

# Its decomposition gives other results than the operator does.
_NOT_DECOMPOSED = (aten._scaled_dot_product_flash_attention_for_cpu.default,)


class Operator:
    def __init__(self, overload: OpOverload) -> None:
        self._overload = overload
        name, base = overload.__name__, overload.overloadpacket.__name__
        self.name = name if overload.namespace == "aten" else f"{overload.namespace}.{name}"
        self.is_supported = supports_aten(self.name)
        # Makes the results, as fake tensors.
        self.fake = _SHORTCUTS.get(overload, overload)
        self.defaults = [(argument.name, argument.default_value) for argument in overload._schema.arguments]
        self.writes = overload._schema.is_mutable
        self.changes_view = torch.Tag.inplace_view in overload.tags
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.detaches = base in ("detach", "detach_") or base.startswith("new_") or base.endswith("_like")
        # Of the other arguments, these read only the type.
        self.reads_first_only = base == "to" or base.endswith("_as")

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the simpler operators in which this one is written, or gives `NotImplemented`."""
        overload = self._overload
        result = DECOMPOSITIONS[overload](*args, **kwargs) if overload in DECOMPOSITIONS else NotImplemented
        if result is NotImplemented:
            result = overload.decompose(*args, **kwargs)
        if result is NotImplemented and overload in decomposition_table and overload not in _NOT_DECOMPOSED:
            return decomposition_table[overload](*args, **kwargs)
        return result


operator_of = functools.cache(Operator)
