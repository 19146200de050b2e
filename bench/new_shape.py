"""Times what planning a new shape costs `train_step` on a model of MiniLM's size, beyond the step itself.

python bench/new_shape.py
"""

import statistics
import time

import torch
import workloads

import anfora.torch


def main() -> None:
    workload = workloads.build(workloads.WORKLOADS["bert"])
    step = anfora.torch.train_step(workload.model, workload.optimizer, workload.loss, disable=["buckets"])

    def seconds(rows: int, length: int) -> float:
        ids, labels = torch.randint(30522, (rows, length)), torch.randint(2, (rows,))
        start = time.perf_counter()
        step(ids, torch.ones_like(ids), labels)
        return time.perf_counter() - start

    print(f"first capture {seconds(4, 16):.2f} s, symbolic capture {seconds(3, 24):.2f} s")
    shapes = [(rows, length) for rows in (2, 5, 8) for length in (13, 32, 57)]
    costs = [1e3 * (seconds(*shape) - min(seconds(*shape), seconds(*shape))) for shape in shapes]
    print(f"a new shape: median {statistics.median(costs):.0f} ms, worst {max(costs):.0f} ms")
    print(f"captures: {step.captures}")


if __name__ == "__main__":
    main()
