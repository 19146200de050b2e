"""Trains a character-level GPT with the CPU recipe of nanoGPT's README.

    python examples/pytorch/char_gpt.py shakespeare.txt

On Tiny Shakespeare, that README reports a validation loss of 1.88.
"""

import math

import torch
import torch.nn.functional as F
from side_by_side import compare, options
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

DEPTH, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
PEAK_RATE, LAST_RATE, WARM_UP = 1e-3, 1e-4, 100


def linear(inputs: int, outputs: int, deviation: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=deviation)
    return layer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # What is added to the residual stream starts smaller in a deeper net.
        residual = 0.02 / math.sqrt(2 * DEPTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH, residual)
        self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH, residual)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.token = nn.Parameter(0.02 * torch.randn(vocabulary, WIDTH))
        self.position = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(F.embedding(ids, self.token) + self.position[: ids.shape[1]])
        return F.linear(self.norm(x), self.token)


def next_character_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def main() -> None:
    args = options(__doc__, steps=2000).parse_args()
    torch.manual_seed(0)
    text = args.text.read()
    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([alphabet[character] for character in text], device=args.device)
    training, validation = ids.tensor_split([len(ids) * 9 // 10])
    windows = training.unfold(0, CONTEXT + 1, 1)
    batches = [[windows[torch.randint(len(windows), (BATCH,))]] for _ in range(args.steps)]
    held_out = [[part] for part in validation.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH)]

    def share_of_peak(step: int) -> float:
        if step < WARM_UP:
            return (step + 1) / (WARM_UP + 1)
        falling = (1 + math.cos(math.pi * (step - WARM_UP) / max(args.steps - WARM_UP, 1))) / 2
        return (LAST_RATE + falling * (PEAK_RATE - LAST_RATE)) / PEAK_RATE

    def optimize(model: nn.Module) -> tuple[torch.optim.Optimizer, LambdaLR]:
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=PEAK_RATE, betas=(0.9, 0.99), fused=True)
        return optimizer, LambdaLR(optimizer, share_of_peak)

    model = Gpt(len(alphabet)).to(args.device)
    compare(args, model, optimize, next_character_loss, batches, held_out)


if __name__ == "__main__":
    main()
