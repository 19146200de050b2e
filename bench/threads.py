"""What more threads gain a step, beside what they gain a large matmul in the same rounds.

python bench/threads.py [WORKLOAD ...] [--threads 2] [--rounds 15]
"""

import argparse
import functools

import torch
import turns
import workloads

import anfora.torch

SIDE = 1536


def on(threads: int, step: turns.Step) -> None:
    torch.set_num_threads(threads)
    step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["gpt", "bert", "lora", "resnet"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    layer = anfora.torch.eval_step(torch.nn.Linear(SIDE, SIDE, bias=False), lambda layer, x: layer(x).sum())
    matmul = functools.partial(layer, torch.randn(SIDE, SIDE))
    print("| Workload | Its gain | The matmul's gain | Share |\n|---|---|---|---|")
    for name in args.workloads:
        pair = [turns.compiled(workloads.build(workloads.WORKLOADS[name])), matmul]
        steps = [functools.partial(on, threads, step) for step in pair for threads in (1, args.threads)]
        times = turns.take_turns(steps, args.rounds, seconds=0.15)
        own, best = turns.ratio(*times[:2]), turns.ratio(*times[2:])
        print(f"| {name} | {own:.2f}x | {best:.2f}x | {own / best:.0%} |", flush=True)


if __name__ == "__main__":
    main()
