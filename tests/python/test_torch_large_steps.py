"""Steps large enough for the planner's blocks, bands and Winograd convolution, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import Twins, holding, weighted

import anfora

CONVOLUTIONS = {
    "winograd": {"out_channels": 24, "kernel_size": 3, "padding": 1},
    "winograd without pads": {"out_channels": 16, "kernel_size": 3},
    "strided": {"out_channels": 32, "kernel_size": 3, "stride": 2, "padding": 1},
    "pointwise": {"out_channels": 40, "kernel_size": 1, "stride": 2},
    "grouped": {"out_channels": 32, "kernel_size": (5, 3), "padding": (2, 0), "groups": 4},
    "depthwise": {"out_channels": 16, "kernel_size": 5, "stride": 2, "padding": 2, "groups": 16},
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, **CONVOLUTIONS[name]), nn.Tanh())
    Twins(model, lambda model, x: weighted(model(x)) / 100).train(torch.randn(16, 3, 29, 24), steps=2)


def test_a_flattened_convolution_with_group_norms_and_pooling():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.GroupNorm(8, 32), nn.Tanh(), nn.Conv2d(32, 64, 3), nn.Tanh(), nn.AvgPool2d(2),
        nn.Flatten(), nn.Linear(9216, 32), nn.GroupNorm(2, 32),
    )  # fmt: skip
    Twins(model, lambda model, x: weighted(model(x)) / 100).train(torch.randn(16, 1, 28, 28), steps=2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch", [16, 64])
def test_recurrences_in_bands(kind, batch):
    torch.manual_seed(0)
    model = kind(12, 40, num_layers=2, batch_first=True, bidirectional=True)
    Twins(model, lambda model, x: weighted(model(x)[0]) / 100).train(torch.randn(batch, 9, 12), steps=2)


def test_long_causal_attention():
    def loss(model, x):
        q, k, v = model.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return weighted(F.scaled_dot_product_attention(q, k, v, is_causal=True)) / 100

    torch.manual_seed(0)
    model, x = holding(qkv=nn.Linear(32, 192)), torch.randn(4, 600, 32)
    assert Twins(model, loss).train(x, steps=2).step.peak_memory(x) < 4 * (4 * 4 * 600 * 600) / 2


def test_the_logits_of_a_large_vocabulary_are_never_whole():
    def loss(model, x, labels):
        return F.cross_entropy(model(x), labels, ignore_index=7)

    torch.manual_seed(0)
    model, batch = (
        nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3000)),
        (torch.randn(1024, 8), torch.randint(9, (1024,))),
    )
    logits = 4 * 1024 * 3000
    assert Twins(model, loss).train(*batch, steps=2).step.peak_memory(*batch) < logits
    assert Twins(model, loss, disable=["blocks"]).train(*batch).step.peak_memory(*batch) > logits


def test_an_unknown_optimisation_is_refused():
    with pytest.raises(anfora.Error, match="winograd"):
        Twins(nn.Linear(2, 1), lambda model, x: model(x).sum(), disable=["vinograd"]).train(torch.ones(2))
