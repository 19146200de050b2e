"""Single layers that the suites' models lack, forward and backward, against eager PyTorch.

python bench/layers.py [LAYER ...] [--rounds 5]

Each follows a pointwise convolution that makes its input, as a layer before it would.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import turns
from torch import Tensor, nn

import anfora.torch

GRID, WINDOW = torch.rand(8, 64, 64, 2) * 2 - 1, torch.hann_window(512)

# Each has its input's channels and extents. The batch is 8.
LAYERS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[int, ...]]] = {
    "depthwise 13x13": (nn.Conv2d(64, 64, 13, padding=6, groups=64), (64, 32, 32)),
    "depthwise 11x11, 3 channels": (nn.Conv2d(3, 3, 11, groups=3), (3, 128, 128)),
    "depth multiplier": (nn.Conv2d(64, 128, 3, padding=1, groups=64), (64, 32, 32)),
    "groups of 4": (nn.Conv2d(128, 128, 3, padding=1, groups=32), (128, 56, 56)),
    "groups of 16": (nn.Conv2d(512, 512, 3, padding=1, groups=32), (512, 14, 14)),
    "9x9 to 3 channels": (nn.Conv2d(32, 3, 9, padding=4), (32, 64, 64)),
    "5x5 to fewer channels": (nn.Conv2d(64, 16, 5, padding=2), (64, 48, 48)),
    "dense 5x5": (nn.Conv2d(32, 64, 5, padding=2), (32, 32, 32)),
    "max pool 13x13": (nn.MaxPool2d(13, 1, 6), (128, 20, 20)),
    "max pool over time": (nn.MaxPool1d(500), (256, 500)),
    "adaptive average": (nn.AdaptiveAvgPool2d(6), (256, 32, 32)),
    "nearest": (nn.Upsample(scale_factor=2), (64, 32, 32)),
    "pixel shuffle": (nn.PixelShuffle(2), (256, 32, 32)),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), (64, 32, 32)),
    "bicubic": (nn.Upsample(scale_factor=2, mode="bicubic"), (64, 32, 32)),
    "grid sample": (partial(F.grid_sample, grid=GRID, align_corners=False), (32, 64, 64)),
    "reflection pad": (nn.ReflectionPad2d(1), (64, 64, 64)),
    "cdist": (lambda x: torch.cdist(x.mT, x.mT + 1), (64, 512)),
    "stft": (lambda x: torch.stft(x[:, 0], 512, 128, window=WINDOW, return_complex=True).abs(), (1, 16000)),
    "fft 2048": (lambda x: torch.fft.rfft(x).abs(), (64, 2048)),
    "quantile": (lambda x: x.quantile(0.9, -1), (8, 20000)),
}


def row(name: str, rounds: int) -> str:
    layer, (channels, *extents) = LAYERS[name]
    first, x = (nn.Conv1d, nn.Conv2d)[len(extents) - 1](4, channels, 1), torch.randn(8, 4, *extents)
    weights = [*first.parameters(), *(layer.parameters() if isinstance(layer, nn.Module) else ())]

    def gradients() -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(first(x)).square().mean(), weights)

    compiled = anfora.torch.compile(gradients, strict=True)
    torch.testing.assert_close(compiled(), gradients(), rtol=1e-2, atol=1e-3)
    eager, ours = turns.take_turns([gradients, compiled], rounds)
    return f"| {name} | {statistics.median(ours) * 1e3:.1f} | {turns.ratio(eager, ours):.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Layer | Time in ms | Speed over eager's |\n|---|---|---|")
    for name in args.layers:
        print(row(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
