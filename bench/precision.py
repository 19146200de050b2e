"""Anfora's step under bf16 autocast, against its own in f32, on the full-size suite.

python bench/precision.py [WORKLOAD ...] [--rounds 3]
"""

import argparse
import statistics
from functools import partial

import full_size
import torch
import turns
import workloads

import anfora.torch


def row(name: str, rounds: int) -> str:
    made = workloads.build(full_size.WORKLOADS[name])
    losses = [made.loss, torch.autocast("cpu", torch.bfloat16)(made.loss)]
    steps = [
        anfora.torch.train_step(made.model, made.optimizer, loss, max_grad_norm=made.max_grad_norm)
        for loss in losses
    ]
    single, half = turns.take_turns([partial(step, *made.batches[0]) for step in steps], rounds)
    arenas = " / ".join(f"{step.peak_memory(*made.batches[0]) / 1e6:.0f}" for step in steps)
    return f"| {name} | {statistics.median(single) * 1e3:.0f} | {turns.ratio(half, single):.2f} | {arenas} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(full_size.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Workload | f32 step in ms | bf16 over f32 | Arena in MB, f32 / bf16 |\n|---|---|---|---|")
    for name in args.workloads:
        print(row(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
