"""The fake results of the operators for which PyTorch's own are slow, wrong, or fix a size."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.decompositions import DECOMPOSITIONS

aten = torch.ops.aten


def _last_states(x: Tensor, first: Any, is_gated: bool) -> list[Tensor]:
    """Under autocast, a gated state keeps a wider type than the matmuls', unless it is projected."""
    states = tensors_in(first)
    kept = torch.promote_types(x.dtype, states[-1].dtype) if is_gated else x.dtype
    return [
        x.new_empty(s.shape, dtype=kept if s.shape[-1] == states[-1].shape[-1] else x.dtype) for s in states
    ]


def _recurrent_results(is_gated: bool, x: Tensor, first: Any, *settings: Any) -> tuple[Tensor, ...]:
    """PyTorch would unroll the layers to find these shapes, which is slow and pins the length."""
    *_, bidirectional, batch_first = settings
    states = _last_states(x, first, is_gated)
    outer = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    outputs = states[0].new_empty((*outer, states[0].shape[-1] * (2 if bidirectional else 1)))
    return outputs.transpose(0, 1) if batch_first else outputs, *states


def _packed_results(
    is_gated: bool, rows: Tensor, _: Tensor, first: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """PyTorch would read the sizes of the batches."""
    states = _last_states(rows, first, is_gated)
    return states[0].new_empty((rows.shape[0], states[0].shape[-1] * (2 if settings[-1] else 1))), *states


def _cell_results(overload: _private.OpOverload, x: Tensor, first: Any, *parameters: Any) -> Any:
    """Under autocast the state may be wider than the weights. PyTorch 2.11 has no fake GRU for a GPU."""
    dtype = _last_states(x, first, True)[0].dtype
    narrowed = _private.tree_map_only(Tensor, lambda state: state.to(x.dtype), first)
    on_cpu = _private.tree_map_only(
        Tensor, lambda it: it.new_empty(it.shape, device="cpu"), (x, narrowed, *parameters)
    )
    if any(it.device != x.device for it in tensors_in([first, *parameters])):
        raise RuntimeError("the tensors are on different devices")
    return _private.tree_map_only(
        Tensor, lambda state: x.new_empty(state.shape, dtype=dtype), overload(*on_cpu)
    )


def _norm_results(overload: _private.OpOverload, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """With half floats and `f32` parameters, the statistics are `f32`. PyTorch's fake ones are not."""
    y, mean, scale, *rest = overload(*args, **kwargs)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in [mean, *tensors_in(args)]])
    return y, mean.to(dtype), scale.to(dtype), *rest


def _ctc_loss_result(scores: Tensor, *others: Any) -> Tensor:
    """PyTorch would read the lengths."""
    is_reduced = len(others) < 5 or others[4] != 0
    return scores.new_empty(() if is_reduced else scores.shape[1:-1])


def _loss_result(overload: _private.OpOverload, x: Tensor, target: Tensor, *others: Any) -> Tensor:
    """PyTorch would add a guard that there are rows."""
    if not (
        x.ndim > 1 and target.ndim and isinstance(x.shape[0], torch.SymInt) and x.shape[0] == target.shape[0]
    ):
        return overload(x, target, *others)  # type: ignore[no-any-return]
    y: Tensor = overload(*(z.new_empty(2, *z.shape[1:]) for z in (x, target)), *others)
    return y.new_empty(x.shape[0], *y.shape[1:]) if y.ndim else y


def _convolution_gradients(dy: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    """Versions of PyTorch differ on whether a gradient that was not asked for is `None`."""
    gradients = aten.convolution_backward.default(dy, x, weight, [dy.shape[1]], *settings[1:-1], [True] * 3)
    return tuple(g if is_wanted else None for g, is_wanted in zip(gradients, settings[-1], strict=True))


def _signal(
    spectra: Tensor, size: int, hop: Any = None, _width: Any = None, _window: Any = None, center: bool = True,
    _normalized: bool = False, _onesided: Any = None, length: Any = None, is_complex: bool = False,
) -> Tensor:  # fmt: skip
    """That of `istft`, whose fake tensors would take a step for each point of a frame."""
    if length is None:
        length = (hop or size // 4) * (spectra.shape[-1] - 1) + (size % 2 if center else size)
    dtype = spectra.dtype if is_complex else spectra.dtype.to_real()
    return spectra.new_empty(*spectra.shape[:-2], length, dtype=dtype)


_RECURRENT = (aten.lstm, True), (aten.gru, True), (aten.rnn_tanh, False), (aten.rnn_relu, False)
_NORMS = (
    aten.native_layer_norm.default, aten.native_group_norm.default, aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default, aten._native_batch_norm_legit.no_stats,
    aten._batch_norm_with_update.default,
)  # fmt: skip
FAKES: dict[_private.OpOverload, Callable[..., Any]] = {
    **{it.input: functools.partial(_recurrent_results, is_gated) for it, is_gated in _RECURRENT},
    **{it.data: functools.partial(_packed_results, is_gated) for it, is_gated in _RECURRENT},
    **{it: functools.partial(_cell_results, it) for it in (aten.lstm_cell.default, aten.gru_cell.default)},
    **{it: functools.partial(_norm_results, it) for it in _NORMS},
    aten.ctc_loss.IntList: _ctc_loss_result,
    aten.ctc_loss.Tensor: _ctc_loss_result,
    aten.istft.default: _signal,
    aten.multilabel_margin_loss.default: DECOMPOSITIONS[aten.multilabel_margin_loss.default],
    aten.unfold_backward.default: lambda windows, sizes, *_: windows.new_empty(sizes),
    **{
        it: functools.partial(_loss_result, it)
        for it in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
    },
    aten.convolution_backward.default: _convolution_gradients,
    aten._is_all_true.default: aten.all.default,
}
