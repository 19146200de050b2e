"""Times steps whose shapes keep changing, with buckets and without, and in eager PyTorch.

python bench/many_shapes.py

Each figure is the mean of a whole run from its first call, so it holds all capturing and planning.
"""

import copy
import time
from collections.abc import Callable

import ragged
import torch
import workloads
from workloads import Batch, Workload

import anfora.torch

STEPS = 1000


def cycling(count: int) -> tuple[Workload, list[Batch]]:
    """An MLP whose batch has each of `count` sizes in turn."""
    batches = [(torch.randn(rows, 784), torch.randint(10, (rows,))) for rows in range(2, 2 + count)]
    return workloads.build(workloads.mlp), [batches[at % count] for at in range(STEPS)]


def new_graphs() -> tuple[Workload, list[Batch]]:
    """Hardly two batches have the same sizes."""
    batches = [batch for _ in range(STEPS // 24) for batch in ragged.graphs().batches]
    return workloads.build(ragged.graphs), batches


def eager(workload: Workload) -> Callable[..., object]:
    def step(*batch: torch.Tensor) -> None:
        workload.optimizer.zero_grad()
        workload.loss(workload.model, *batch).backward()
        workload.optimizer.step()

    return step


def main() -> None:
    print(f"{'ms a step: whole run / last half':34}{'eager':>14}{'no buckets':>14}{'buckets':>14}")
    cases = {"mlp, 60 sizes": cycling(60), "mlp, 100 sizes": cycling(100), "graphs, all new": new_graphs()}
    for name, (workload, batches) in cases.items():
        first, *others = (copy.deepcopy(workload) for _ in range(3))
        compiled = (
            anfora.torch.train_step(own.model, own.optimizer, own.loss, strict=True, disable=disable)
            for own, disable in zip(others, (["buckets"], []), strict=True)
        )
        steps, totals = [eager(first), *compiled], [[0.0, 0.0] for _ in range(3)]
        # They take turns of 50 steps, as the machine's speed drifts.
        for start in range(0, len(batches), 50):
            for step, total in zip(steps, totals, strict=True):
                time.sleep(0.05)
                began = time.perf_counter()
                for batch in batches[start : start + 50]:
                    step(*batch)
                total[2 * start >= len(batches)] += 1e3 * (time.perf_counter() - began) / len(batches)
        cells = (f"{early + late:.2f} / {2 * late:.2f}" for early, late in totals)
        print(f"{name:34}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
