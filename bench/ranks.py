"""Races ranks of one thread each against PyTorch's DistributedDataParallel, on the same process group.

torchrun --standalone --nproc-per-node 2 bench/ranks.py [WORKLOAD ...] [--rounds 5]

"Alone" is the step that sends nothing, run on all ranks at once. The last columns are not measured: they
estimate, from that time and the bytes sent, the speed of 64 ranks over that of one.
"""

import argparse
import copy
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import race
import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel

import anfora.torch

Step = Callable[..., torch.Tensor]

MANY = 64
# Each with its bytes a second, and the seconds that a message takes to start.
NETWORKS = {"10 Gb/s": (1.25e9, 50e-6), "100 Gb/s": (12.5e9, 10e-6)}


def data_parallel(workload: workloads.Workload) -> Step:
    if any(parameter.ndim == 4 for parameter in workload.model.parameters()):
        workload.model.to(memory_format=torch.channels_last)
    wrapped = DistributedDataParallel(workload.model, gradient_as_bucket_view=True)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        workload.optimizer.zero_grad()
        loss = workload.loss(wrapped, *batch)
        loss.backward()
        workload.optimizer.step()
        return loss.detach()

    return step


def compiled(workload: workloads.Workload, group: Any) -> anfora.torch.TrainStep:
    return anfora.torch.train_step(workload.model, workload.optimizer, workload.loss, process_group=group)


def over_ranks(value: float, how: Any) -> float:
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64), how)
    return total.item()


def timed(step: Step, batches: list[workloads.Batch], count: int) -> float:
    """The median step of the slowest rank."""
    dist.barrier()
    times = []
    for batch in itertools.islice(itertools.cycle(batches), count):
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    return over_ranks(statistics.median(times), dist.ReduceOp.MAX)


def estimate(seconds: float, sizes: list[int], rate: float, latency: float) -> float:
    """Each bucket, and the ranks' agreement, goes twice round a ring. None of it is taken to overlap."""
    hops = 2 * (MANY - 1)
    return MANY * seconds / (seconds + hops * ((len(sizes) + 1) * latency + sum(sizes) / MANY / rate))


def row(name: str, rounds: int) -> str:
    workload, ranks = workloads.build(workloads.WORKLOADS[name]), dist.get_world_size()
    batches = workload.batches[dist.get_rank() % len(workload.batches) :] + workload.batches
    ours, alone = (compiled(copy.deepcopy(workload), group) for group in (dist.group.WORLD, None))
    theirs = data_parallel(workload)
    for batch in batches[: race.CHECKED_STEPS]:
        expected = over_ranks(theirs(*batch).item() / ranks, dist.ReduceOp.SUM)
        if not math.isclose(found := ours(*batch).item(), expected, rel_tol=2e-3):
            raise SystemExit(f"{name}: the loss is {found}, but DistributedDataParallel's is {expected}")
        alone(*batch)
    count = max(2, int(race.TURN_SECONDS / timed(theirs, batches, 2)))
    times = [[timed(step, batches, count) for step in (theirs, ours, alone)] for _ in range(rounds)]
    ms = [1e3 * statistics.median(column) for column in zip(*times, strict=True)]
    buckets = re.findall(r"[fi](\d+)\[(\d+)\] bucket", str(ours.explain(*batches[0])))
    sizes = [int(bits) // 8 * int(length) for bits, length in buckets]
    cells = [name, f"{ms[0]:.3g}", f"{ms[1]:.3g}", f"{ms[0] / ms[1]:.2f}x", f"{ms[2]:.3g}"]
    cells += [f"{sum(sizes) / 1e6:.3g}", str(len(sizes))]
    cells += [f"{estimate(ms[2] / 1e3, sizes, *network):.0f}x" for network in NETWORKS.values()]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=race.NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    columns = ["Workload", "DDP ms", "Anfora ms", "Speed", "Alone ms", "MB sent", "Buckets", *NETWORKS]
    heading = f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for line in itertools.chain([heading], (row(name, args.rounds) for name in args.workloads)):
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
