"""How a transformer step's temporaries and time grow with the length of its sequence.

python bench/attention.py [LENGTH ...] [--rounds 5]

The last column is the time with `claims` switched off, so that attention runs as matmuls and kernels.
"""

import argparse
import statistics

import torch
import turns
import workloads

import anfora.torch


def row(length: int, rounds: int) -> str:
    model = workloads.Gpt(vocab=256, context=length, width=256, heads=4, depth=2)
    batches = workloads.draw(lambda: (torch.randint(256, (1, length)), torch.randint(256, (1, length))))
    made = workloads.Workload(model, workloads.adamw(model, 3e-4), workloads.classify, batches)
    peak = anfora.torch.train_step(model, made.optimizer, made.loss).peak_memory(*batches[0])
    on, off = turns.take_turns([turns.compiled(made), turns.compiled(made, disable=["claims"])], rounds)
    return f"| {length} | {peak / 1e6:.1f} | {statistics.median(on) * 1e3:.1f} | {turns.ratio(off, on):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", nargs="*", type=int, default=[64, 256, 2560])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Length | Arena in MB | Step in ms | Unclaimed, over claimed |\n|---|---|---|---|")
    for length in args.lengths:
        print(row(length, args.rounds), flush=True)


if __name__ == "__main__":
    main()
