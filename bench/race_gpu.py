"""Race training engines on an NVIDIA GPU, side by side in one run.

    python race_gpu.py [WORKLOAD ...] [--precision float32|tf32] [--json FILE]

The method is that of race.py: each step takes a batch that is on the GPU, and ends by reading its
loss. All engines compile at once, which needs about 2 GB of host memory for each, and inflates
`first s`. Then they are timed in turns.

    eager     PyTorch, with fused or foreach optimizers
    inductor  torch.compile in the mode `reduce-overhead`, which uses CUDA graphs
    captured  torch.compile, with the whole step, optimizer too, in one torch.cuda.CUDAGraph
    jax       one jitted function for the whole step
"""

import argparse
import functools
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import race

TURN_SECONDS = 0.06
SETTLE_SECONDS = 0.005
STEPS_BEFORE_CAPTURE = 2

Step = Callable[[int], float]


def stepper(tf32: bool, engine: str, name: str, workload: Any) -> Step:
    if engine == "jax":
        import jax

        if jax.default_backend() != "gpu":
            raise RuntimeError("JAX finds no GPU")
        jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
        return race.stepper(engine, name, workload)

    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    workload.model.cuda()
    workload.batches = [tuple(x.cuda() for x in batch) for batch in workload.batches]
    if engine == "anfora":
        return race.stepper(engine, name, workload)
    if name == "resnet" and tf32:  # cuDNN's tensor-core kernels want this layout
        workload.model.to(memory_format=torch.channels_last)
        workload.batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in workload.batches]
    if engine == "captured":
        return captured(name, workload)

    model, optimizer, loss_of = workload.model, workload.optimizer, workload.loss
    update = optimizer.step
    if engine == "inductor":
        loss_of = torch.compile(loss_of, mode="reduce-overhead")
        if not optimizer.defaults.get("fused"):
            update = torch.compile(update)

    def step(index: int) -> float:
        if engine == "inductor":
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(model, *workload.batches[index])
        loss.backward()
        update()
        return float(loss.item())

    return step


def captured(name: str, workload: Any) -> Step:
    import torch

    model, optimizer = workload.model, workload.optimizer
    for group in optimizer.param_groups:
        group["capturable"] = True
    # torch.compile has no second derivatives.
    loss_of = workload.loss if name == "pinn" else torch.compile(workload.loss)
    update = optimizer.step if optimizer.defaults.get("fused") else torch.compile(optimizer.step)
    inputs = [x.clone() for x in workload.batches[0]]
    graph, calls, losses = torch.cuda.CUDAGraph(), itertools.count(), []
    # The steps before a capture must not use the default stream.
    torch.cuda.synchronize()
    torch.cuda.set_stream(stream := torch.cuda.Stream())

    def train() -> None:
        optimizer.zero_grad()
        loss = loss_of(model, *inputs)
        loss.backward()
        update()
        losses[:] = [loss.detach()]

    def step(index: int) -> float:
        for fixed, x in zip(inputs, workload.batches[index], strict=True):
            fixed.copy_(x)
        call = next(calls)
        if call == STEPS_BEFORE_CAPTURE:
            with torch.cuda.graph(graph, stream=stream):
                train()
        if call < STEPS_BEFORE_CAPTURE:
            train()
        else:
            graph.replay()
        return float(losses[0].item())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=race.NAMES)
    parser.add_argument("--engines", default="eager,inductor,captured,jax,anfora")
    parser.add_argument("--precision", choices=["float32", "tf32"], default="float32", help="of matmuls")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=900, help="seconds for all engines to compile")
    parser.add_argument("--warm", action="store_true", help="keep the engines' compile caches")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    # The engines share the GPU's memory and the cores.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    engines = list(dict.fromkeys(["eager", *args.engines.split(",")]))
    make_step = functools.partial(stepper, args.precision == "tf32")
    deadline = time.monotonic() + args.patience
    runners = {
        name: {
            engine: race.Runner(make_step, engine, name, race.Setup(cold=not args.warm)) for engine in engines
        }
        for name in args.workloads
    }
    for runner in (runner for group in runners.values() for runner in group.values()):
        runner.await_first_steps(max(0, deadline - time.monotonic()))

    print(f"Every engine multiplies in {args.precision}.\n{race.HEADING}")
    results, speedups = {}, []
    for name, group in runners.items():
        results[name] = race.take_turns(group, args.rounds, TURN_SECONDS, SETTLE_SECONDS)
        speedups.append(race.report(name, results[name]))
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    race.conclude(speedups)
    if "anfora" in engines and None in speedups:
        raise SystemExit("Anfora has failed on some workload")


if __name__ == "__main__":
    main()
