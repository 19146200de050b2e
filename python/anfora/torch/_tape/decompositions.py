"""Operators that PyTorch has not written in simpler ones, or only by reading their values."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anfora._native import Error
from anfora.torch import _private

aten = torch.ops.aten


def _repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    ends = repeats.cumsum(0)
    _private.assert_async(
        (repeats >= 0).all() & (repeats.sum() == output_size), "the repeats add up to the size"
    )
    passed = ends.new_zeros(output_size + 1).index_add(0, ends.clamp(0, output_size), torch.ones_like(ends))
    return passed[:output_size].cumsum(0).to(repeats.dtype)


def _angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), math.nan, torch.where(x < 0, math.pi, x.sign().abs() * 0.0))


def _cov(
    x: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Any:
    if fweights is not None or aweights is not None or x.ndim > 2:
        return NotImplemented
    rows = torch.atleast_2d(x)
    centered = rows - rows.sum(1, keepdim=True) / rows.shape[1]
    return (centered @ centered.T / max(rows.shape[1] - correction, 0)).squeeze()


def _eye(rows: Any, columns: Any = None, **options: Any) -> Tensor:
    """PyTorch's counts in the narrowest type that fits, which may be one that programs lack."""
    own, other = (
        torch.arange(n, device=options.get("device")) for n in (rows, rows if columns is None else columns)
    )
    return (own[:, None] == other).to(options.get("dtype") or torch.get_default_dtype())


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Any:
    """PyTorch's writes through `as_strided`."""
    if x.ndim != 2 or wrap:
        return NotImplemented
    x.diagonal().fill_(value)
    return x


def _hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    """PyTorch has a decomposition of its own only after version 2.11."""
    if length == 1:
        return torch.ones(1, **options)
    angles = torch.arange(length, device=options.get("device"), dtype=torch.float64) * math.tau
    window = 0.5 - 0.5 * (angles / (length if periodic else length - 1)).cos()
    return window.to(options.get("dtype") or torch.get_default_dtype())


def _max_pool_backward(dy: Tensor, x: Tensor, *settings: Any) -> Tensor:
    positions = settings[-1].flatten(-2)
    return torch.zeros_like(x).flatten(-2).scatter_add(-1, positions, dy.flatten(-2)).reshape(x.shape)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """PyTorch's leaves an axis on the loss of a single example."""
    loss: Tensor = aten.multilabel_margin_loss_forward(x, target, reduction)[0]
    return loss if x.ndim == 2 else loss.reshape(())


# The values of the arguments of `grid_sampler`.
_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _source_position(coordinate: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    distance = (coordinate + 1) / 2 * span
    if padding == _REFLECTION and span:
        distance = torch.where(distance < 0, -distance, distance)
        is_mirrored = (distance / span).floor() % 2 == 1
        distance = torch.where(is_mirrored, span - distance.fmod(span), distance.fmod(span))
    position = distance + low
    # Unlike `clamp`, this has no gradient at its bounds.
    return position if padding == _ZEROS else F.hardtanh(position, 0, size - 1)


def _grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Each tap reads a whole row of channels, where PyTorch's decomposition reads single elements."""
    if mode not in (_LINEAR, _NEAREST):
        return NotImplemented

    def neighbours(coordinate: Tensor, size: Any) -> Sequence[tuple[Tensor, Any]]:
        position = _source_position(coordinate, size, padding, align_corners)
        if mode == _NEAREST:
            return [(position.round(), 1.0)]
        below = position.floor()
        return [(below, below + 1 - position), (below + 1, position - below)]

    sizes, wide, terms = x.shape[2:], torch.promote_types(x.dtype, torch.float32), []
    rows, coordinates = x.to(wide).movedim(1, -1).flatten(0, -2), grid.to(wide).flatten(1, -2).unbind(-1)
    for corner in itertools.product(*map(neighbours, reversed(coordinates), sizes)):
        place = torch.arange(x.shape[0], device=x.device)[:, None]
        share, is_inside = rows.new_ones(()), rows.new_ones(()).bool()
        for (position, weight), size in zip(corner, sizes, strict=True):
            place = place * size + position.nan_to_num().clamp(0, size - 1).long()
            share, is_inside = share * weight, is_inside & (position >= 0) & (position < size)
        terms.append(torch.where(is_inside[..., None], rows[place] * share.expand_as(place)[..., None], 0))
    return sum(terms[1:], terms[0]).to(x.dtype).unflatten(1, grid.shape[1:-1]).movedim(-1, 1)


def _renormalise_rows(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = table[ids.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    return table.index_put_(
        [ids.flatten()], rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    )


def _embedding(
    table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    """An embedding with `scale_grad_by_freq`. A sparse gradient is left to PyTorch."""
    if sparse:
        raise Error("an embedding with a sparse gradient")
    rows, flat = aten.embedding(table, ids, padding), ids.flatten()
    counts = table.new_zeros(table.shape[0]).index_add(0, flat, table.new_ones(flat.shape))[ids]
    return torch.where(rows.isfinite(), rows.detach() + (rows - rows.detach()) / counts[..., None], rows)


def _attention(query: Tensor, *others: Any, scale: float | None = None, **options: Any) -> Any:
    """Moves the scale into the query, so that it may change from call to call."""
    if scale is None:
        return NotImplemented
    return aten.scaled_dot_product_attention(query * scale, *others, scale=1.0, **options)


DECOMPOSITIONS: dict[_private.OpOverload, Callable[..., Any]] = {
    aten.angle.default: _angle,
    aten.cov.default: _cov,
    aten.embedding.default: _embedding,
    aten.embedding_renorm_.default: _renormalise_rows,
    aten.eye.default: _eye,
    aten.eye.m: _eye,
    aten.fill_diagonal_.default: _fill_diagonal,
    aten.grid_sampler_2d.default: _grid_sampler,
    aten.grid_sampler_3d.default: _grid_sampler,
    aten.hann_window.default: _hann_window,
    aten.hann_window.periodic: _hann_window,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.multilabel_margin_loss.default: _multilabel_margin_loss,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.scaled_dot_product_attention.default: _attention,
}
