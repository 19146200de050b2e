"""Each way to compute a convolution, a pooling or a resize gives PyTorch's values and gradients."""

import random

import pytest
import torch
import torch.nn.functional as F

import anfora.torch


def agrees(function, *shapes, ties=False):
    def results(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        y = function(*inputs)
        return y.detach(), torch.autograd.grad(y.sin().sum(), inputs)

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    inputs = [x.round() if ties else x for x in inputs]
    torch.testing.assert_close(anfora.torch.compile(results, strict=True)(*inputs), results(*inputs))


def window(seed, largest):
    """Its settings, and the extents of an input that it fits."""
    rng, rank = random.Random(seed), 1 + seed % 3
    torch.manual_seed(seed)
    sizes = [rng.randint(largest[rank - 1] * 3 // 4, largest[rank - 1]) for _ in range(rank)]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 3]) for _ in sizes] for _ in range(2))
    strides = strides if seed % 2 else [1] * rank
    settings = {"stride": strides, "dilation": dilations, "padding": [rng.randint(0, k // 2) for k in sizes]}
    return sizes, settings, [(k - 1) * d + rng.randint(1, 7) for k, d in zip(sizes, dilations, strict=True)]


SMALL, LARGE = (5, 4, 3), (90, 12, 6)
# The groups, the channels and the outputs of each, and the largest window for each rank.
CONVOLUTIONS = {
    "few outputs": (1, 12, 3, SMALL),
    "large depthwise": (9, 1, 1, LARGE),
    "large planar": (3, 1, 1, LARGE),
    "planar": (2, 1, 1, SMALL),
    "multiplier": (8, 1, 2, SMALL),
    "narrow groups": (8, 3, 2, SMALL),
    "groups": (2, 5, 3, SMALL),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions(kind, seed):
    groups, channels, outputs, largest = CONVOLUTIONS[kind]
    sizes, settings, extents = window(seed, largest)
    conv, weight = getattr(F, f"conv{len(sizes)}d"), (groups * outputs, channels, *sizes)
    agrees(lambda x, w: conv(x, w, groups=groups, **settings) / 9, (2, groups * channels, *extents), weight)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_with_long_lines(seed):
    sizes, settings, extents = window(seed, SMALL)
    settings["stride"][-1], extents[-1] = 1, extents[-1] + 80
    conv = getattr(F, f"conv{len(sizes)}d")
    agrees(lambda x, w: conv(x, w, **settings) / 9, (2, 27, *extents), (9, 27, *sizes))


def test_half_floats_with_long_lines_are_rounded_once():
    def results(x, w, dy):
        x, w = (it.detach().requires_grad_() for it in (x, w))
        y = F.conv3d(x, w, padding=1)
        return y.detach(), *torch.autograd.grad(y, (x, w), dy)

    # Sums of such integers are exact in f32.
    inputs = [torch.randint(9, shape) for shape in ((2, 16, 3, 4, 20), (16, 16, 3, 3, 3), (2, 16, 3, 4, 20))]
    found = anfora.torch.compile(results, strict=True)(*(x.bfloat16() for x in inputs))
    expected = tuple(x.bfloat16() for x in results(*(x.double() for x in inputs)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_the_mean_of_a_large_window(seed):
    sizes, settings, extents = window(seed, LARGE)
    pool = getattr(F, f"avg_pool{len(sizes)}d")
    agrees(lambda x: pool(x, sizes, settings["stride"], settings["padding"]), (2, 3, *extents))


@pytest.mark.parametrize("seed", range(12))
def test_the_first_largest_element_of_a_large_window_gets_the_gradient(seed):
    sizes, settings, extents = window(seed, LARGE)
    pool = getattr(F, f"max_pool{len(sizes)}d")
    agrees(lambda x: pool(x, sizes, **settings), (2, 3, *extents), ties=True)


@pytest.mark.parametrize(
    ("size", "step"), [(1, 1), (3, 5), (12, 4), (13, 3), (30, 1), (70, 2), (97, 9), (100, 1)]
)
def test_overlapping_windows(size, step):
    agrees(lambda x: x.unfold(1, size, step), (2, 100, 3))


@pytest.mark.parametrize("size", [1, (3, 4), (5, 7), (13, 8)])
@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_adaptive_pooling(pool, size):
    agrees(lambda x: pool(x, size), (2, 3, 9, 8), ties=True)


@pytest.mark.parametrize("channels", [2, 8])
@pytest.mark.parametrize("how", [{"scale_factor": 1.1}, {"scale_factor": 2.6}, {"size": 1}, {"size": 4}])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
def test_interpolation(mode, rank, align_corners, how, channels):
    shape = (2, channels, 11, 4, 1)[: 2 + rank]
    agrees(lambda x: F.interpolate(x, mode=mode, align_corners=align_corners, **how), shape)


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist"])
@pytest.mark.parametrize("rows", [4, 30])
def test_euclidean_distances(rows, mode):
    agrees(lambda a, b: torch.cdist(a, b, compute_mode=mode), (2, rows, 5), (3, 5), ties=True)


def test_frames_are_added_up():
    window = torch.hann_window(16, dtype=torch.float64)
    agrees(lambda x: torch.istft(torch.view_as_complex(x), 16, 4, window=window), (2, 9, 20, 2))


def test_the_gradient_of_windows_takes_memory_in_proportion():
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.unfold(0, 2048, 512).sin().sum(), x)

    x = torch.randn(1 << 16)
    assert anfora.torch.compile(gradient).peak_memory(x) < 32 * x.nbytes


@pytest.mark.parametrize("settings", [(3, 2, 1), (2, 2, 1, 1, True), (3, 1, 1, 2), (9, 2, 4), (70, 3, 30)])
@pytest.mark.parametrize("special", [torch.nan, -torch.inf])
def test_max_pooling_chooses_the_last_nan_and_never_a_pad(settings, special):
    def results(x):
        x = x.detach().requires_grad_()
        y, positions = F.max_pool2d(x, *settings, return_indices=True)
        return y.detach(), positions, torch.autograd.grad(y, x, torch.arange(y.numel()).view_as(y) % 3 + 1.0)

    x = torch.randint(3, (2, 9, 13, 14)).float()
    x[torch.rand(x.shape) < torch.linspace(0, 1, 9)[:, None, None]] = special
    found = anfora.torch.compile(results, strict=True)(x)
    torch.testing.assert_close(found, results(x), rtol=0, atol=0, equal_nan=True)
