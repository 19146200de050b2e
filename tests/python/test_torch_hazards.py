"""Small training steps of the kinds that other compilers have got silently wrong."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn, tensor
from torch_support import Twins, holding, sgd, weighted


@dataclass
class Case:
    loss: Callable[..., Tensor]  # loss(model, *batch)
    parts: dict[str, Tensor | nn.Module]  # the model's parameters and layers, by attribute name
    batch: tuple[Tensor, ...] = ()
    later_batch: tuple[Tensor, ...] = ()  # replaces `batch` after the first step
    buffers: dict[str, Tensor] = field(default_factory=dict)
    optimizer: Callable[..., torch.optim.Optimizer] = sgd


def attention_with_another_permutation() -> Case:
    def loss(m: nn.Module) -> Tensor:
        scores = m.q.permute(0, 2, 1, 3) @ m.k.permute(0, 2, 3, 1) / 3
        return weighted(scores.softmax(-1) @ m.v.permute(0, 2, 1, 3))

    return Case(loss, {name: randn(2, 4, 4, 4) for name in "qkv"})


def zero_padding_before_max_pool() -> Case:
    return Case(lambda m: weighted(F.max_pool2d(F.pad(m.x, (1, 1, 1, 1)), 3)), {"x": -torch.rand(1, 2, 4, 4)})


def norm_times_a_larger_tensor() -> Case:
    def loss(m: nn.Module) -> Tensor:
        centered = m.x - m.x.mean(-1, keepdim=True)
        return weighted(centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt() * m.scale)

    return Case(loss, {"x": randn(1, 5), "scale": randn(3, 5)})


def addmm_with_alpha_and_beta() -> Case:
    return Case(
        lambda m: weighted(torch.addmm(m.bias, m.a, m.b, beta=0.5, alpha=2)),
        {"bias": randn(3), "a": randn(2, 4), "b": randn(4, 3)},
    )


def intermediate_with_a_second_user() -> Case:
    def loss(m: nn.Module, x: Tensor) -> Tensor:
        hidden = m.layer(x)
        return weighted(hidden + hidden.relu()) + hidden.softmax(0).square().sum()

    return Case(loss, {"layer": nn.Linear(7, 9)}, (randn(5, 7),))


def softmax_of_huge_scaled_logits() -> Case:
    return Case(lambda m: weighted((m.x * 0.3).softmax(0)), {"x": tensor([3e10, 1e10, -2e10])})


def buffer_updated_after_use() -> Case:
    def loss(m: nn.Module) -> Tensor:
        value = (m.w * (2 * m.count)).sum()
        m.count.add_(1)
        return value

    return Case(loss, {"w": torch.ones(2)}, buffers={"count": tensor([2.0, 3.0])})


def buffer_overwritten_by_its_own_transpose() -> Case:
    def loss(m: nn.Module) -> Tensor:
        m.table.copy_(m.table.T * 1.5)
        return weighted(m.w * m.table.clone())

    return Case(loss, {"w": randn(130, 130)}, buffers={"table": randn(130, 130)})


def tied_embedding_with_repeated_ids() -> Case:
    embed, head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
    head.weight = embed.weight
    return Case(
        lambda m, ids: F.cross_entropy(m.head(m.embed(ids)), ids.flip(0)),
        {"embed": embed, "head": head},
        (tensor([0, 0, 1, 4]),),
    )


def per_token_loss_weights() -> Case:
    return Case(
        lambda m, h, y: weighted(F.cross_entropy(h @ m.w.T, y, reduction="none")),
        {"w": randn(11, 4)},
        (randn(6, 4), tensor([0, 2, 10, 3, 3, 7])),
    )


def ignored_targets_with_weights_and_smoothing() -> Case:
    return Case(
        lambda m, y: F.cross_entropy(m.logits, y, weight=m.classes, label_smoothing=0.1),
        {"logits": randn(3, 2)},
        (tensor([-100, 1, 0]),),
        buffers={"classes": tensor([0.2, 0.3])},
    )


def fully_masked_attention_row() -> Case:
    return Case(
        lambda m, mask: weighted(F.scaled_dot_product_attention(m.q, m.k, m.v, mask)),
        {name: randn(1, 1, 2, 4) for name in "qkv"},
        (tensor([[-torch.inf, -torch.inf], [0, 0]]),),
    )


def guarded_square_root() -> Case:
    return Case(
        lambda m: torch.where(m.x > 0, torch.where(m.x > 0, m.x, 1).sqrt(), m.x).sum(),
        {"x": tensor([-1.0, -4.0, 9.0])},
    )


def layer_norm_far_from_zero() -> Case:
    return Case(
        lambda m, x: weighted(m.norm(x)), {"norm": nn.LayerNorm(4)}, (10000 + torch.arange(4.0)[None],)
    )


def ties_in_maximum_and_max_pool() -> Case:
    return Case(
        lambda m: F.max_pool2d(m.a, 2).sum() + m.b.amax() + torch.maximum(m.c, torch.zeros(3)).sum(),
        {"a": torch.ones(1, 1, 2, 2), "b": torch.ones(4), "c": torch.zeros(3)},
    )


def batch_norm_statistics() -> Case:
    return Case(lambda m, x: weighted(m.norm(x)), {"norm": nn.BatchNorm1d(2)}, (randn(3, 2),))


def unused_is_not_zero_gradient() -> Case:
    return Case(
        lambda m: (m.used.sin() + 0 * m.zeroed).sum(),
        {name: torch.ones(1) for name in ("used", "unused", "zeroed")},
        optimizer=lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.1),
    )


def broadcast_on_both_sides() -> Case:
    return Case(lambda m: weighted((m.a + m.b).tanh()), {"a": randn(2, 3, 1, 5), "b": randn(2, 1, 4, 5)})


def strided_batch() -> Case:
    return Case(lambda m, x: weighted(m.layer(x)), {"layer": nn.Linear(6, 3)}, (randn(12, 10).T[::2, ::2],))


def gradient_inside_the_loss() -> Case:
    def loss(m: nn.Module, x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean()

    return Case(loss, {"net": nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))}, (randn(16, 1),))


def detach_and_no_grad() -> Case:
    def loss(m: nn.Module) -> Tensor:
        with torch.no_grad():
            target = m.x.sin()
        return weighted(m.x * m.x.detach() + (m.x - target).square())

    return Case(loss, {"x": randn(6)})


def custom_backward() -> Case:
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return dy * (ctx.saved_tensors[0].abs() < 1)

    return Case(lambda m: weighted(StraightThrough.apply(m.x)), {"x": randn(9)})


def padding_that_appears_later() -> Case:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.5,
    )  # fmt: skip
    return Case(
        lambda m, ids, mask: weighted(m.net(input_ids=ids, attention_mask=mask).pooler_output) / 10,
        {"net": BertModel(config)},
        (torch.randint(20, (2, 5)), torch.ones(2, 5, dtype=torch.long)),
        later_batch=(torch.randint(20, (2, 5)), tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])),
    )


CASES = [
    attention_with_another_permutation, zero_padding_before_max_pool, norm_times_a_larger_tensor,
    addmm_with_alpha_and_beta, intermediate_with_a_second_user, softmax_of_huge_scaled_logits,
    buffer_updated_after_use, buffer_overwritten_by_its_own_transpose,
    tied_embedding_with_repeated_ids, per_token_loss_weights,
    ignored_targets_with_weights_and_smoothing, fully_masked_attention_row, guarded_square_root,
    layer_norm_far_from_zero, ties_in_maximum_and_max_pool, batch_norm_statistics,
    unused_is_not_zero_gradient, broadcast_on_both_sides, strided_batch, gradient_inside_the_loss,
    detach_and_no_grad, custom_backward, padding_that_appears_later,
]  # fmt: skip


@pytest.mark.parametrize("make", CASES)
def test_three_steps_agree_with_eager(make):
    torch.manual_seed(0)
    case = make()
    twins = Twins(holding(case.buffers, **case.parts), case.loss, case.optimizer)
    twins.train(*case.batch).train(*case.later_batch or case.batch, steps=2)
