"""Looks for cliffs: an LSTM's and a narrow MLP's speed over batch sizes and widths.

python bench/sweep.py [lstm] [mlp] [--rounds 5]

Each cell is the step's GFLOP/s, and its time with `blocks` switched off over its time with them on.
"""

import argparse
import statistics

import torch
import turns
import workloads
from torch import Tensor, nn

BATCHES = [4, 8, 16, 32, 64, 128, 256]
WIDTHS = [32, 64, 128, 256, 512, 1024]
LENGTH, LAYERS, CLASSES = 32, 6, 16


class Lstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(width, width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(x)[0])
        return logits


def workload(kind: str, batch: int, width: int) -> workloads.Workload:
    hidden = (layer for _ in range(LAYERS) for layer in (nn.Linear(width, width), nn.Tanh()))
    model = Lstm(width) if kind == "lstm" else nn.Sequential(*hidden, nn.Linear(width, CLASSES))
    rows = (batch, LENGTH) if kind == "lstm" else (batch,)
    batches = workloads.draw(lambda: (torch.randn(*rows, width), torch.randint(CLASSES, rows)))
    return workloads.Workload(model, workloads.adamw(model, 1e-4), workloads.classify, batches)


def cell(kind: str, batch: int, width: int, rounds: int) -> str:
    made = workload(kind, batch, width)
    steps = [turns.compiled(made), turns.compiled(made, disable=["blocks"])]
    on, off = turns.take_turns(steps, rounds, seconds=0.02)
    # Each parameter takes part in three multiply-adds for each row.
    operations = 6 * made.batches[0][1].numel() * sum(p.numel() for p in made.model.parameters())
    return f"{operations / statistics.median(on) / 1e9:.0f} / {turns.ratio(off, on):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=["lstm", "mlp"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for kind in args.kinds:
        print(f"\n| {kind}: batch by width |", " | ".join(map(str, WIDTHS)), "|")
        print("|---" * (len(WIDTHS) + 1) + "|")
        for batch in BATCHES:
            cells = (cell(kind, batch, width, args.rounds) for width in WIDTHS)
            print(f"| {batch} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
