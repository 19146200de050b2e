"""Race training engines on an NVIDIA GPU, side by side in one run.

    python race_gpu.py [WORKLOAD ...] [--suite workloads|full_size] [--precision float32|tf32] [--json FILE]

The method is that of race.py: each step takes a batch that is on the GPU, and ends by reading its
loss. The engines of several workloads compile at once, which needs about 2 GB of host memory for each, and
inflates `first s`. Then they are timed in turns. The `full_size` suite runs under bf16 autocast.

    eager     PyTorch, with fused or foreach optimizers
    compile   torch.compile in its default mode
    inductor  torch.compile in the mode `reduce-overhead`, which uses CUDA graphs
    captured  torch.compile, with the whole step, optimizer too, in one torch.cuda.CUDAGraph
    jax       one jitted function for the whole step

Anfora's engines are those of race.py.
"""

import argparse
import functools
import importlib
import itertools
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import race

# For each suite: its module, its engines, and the seconds of a turn.
SUITES = {
    "workloads": ("workloads", "eager,inductor,captured,jax,anfora", 0.06),
    "full_size": ("full_size_gpu", "compile,inductor,anfora", 0.3),
}
# What the engines of one full-size workload take together.
WORKLOAD_BYTES = 60e9
SETTLE_SECONDS = 0.005
STEPS_BEFORE_CAPTURE = 2

Step = Callable[[int], float]


def stepper(tf32: bool, bf16: bool, engine: str, name: str, workload: Any) -> Step:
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
    if engine in race.OURS:
        return race.stepper(engine, name, workload)
    if workload.images and (tf32 or bf16):  # cuDNN's tensor-core kernels want this layout
        workload.model.to(memory_format=torch.channels_last)
        workload.batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in workload.batches]
    if engine == "captured":
        return captured(name, workload)

    model, optimizer, loss_of = workload.model, workload.optimizer, workload.loss
    update = optimizer.step
    if engine != "eager":
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if engine == "inductor" else None)
        if not optimizer.defaults.get("fused"):
            update = torch.compile(update)

    def step(index: int) -> float:
        if engine == "inductor":
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(model, *workload.batches[index])
        loss.backward()
        clip(workload)
        update()
        return float(loss.item())

    return step


def clip(workload: Any) -> None:
    import torch

    if workload.max_grad_norm:
        torch.nn.utils.clip_grad_norm_(workload.model.parameters(), workload.max_grad_norm, foreach=True)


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
        clip(workload)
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


def describe_gpu() -> tuple[str, int, float]:
    """Its name, its memory, and the operations in a second of a large bf16 matmul on random numbers."""
    import torch
    from torch.utils.benchmark import Timer

    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    gpu, seconds = torch.cuda.get_device_properties(), Timer("x @ x", globals={"x": x}).timeit(20).mean
    return gpu.name, gpu.total_memory, 2 * len(x) ** 3 / seconds


def operations(suite: str, name: str) -> int:
    """Those of a step's matmuls and convolutions as the model writes them, masked scores included."""
    import workloads
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False)
    workload = workloads.build(importlib.import_module(suite).WORKLOADS[name], device="meta")
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, sdpa_kernel(SDPBackend.MATH), counter:
        workload.loss(workload.model, *map(fake.from_tensor, workload.batches[0])).backward()
    return int(counter.get_total_flops())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--suite", choices=SUITES, default="workloads")
    parser.add_argument("--engines")
    parser.add_argument("--precision", choices=["float32", "tf32"], default="float32", help="of f32 matmuls")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=900, help="seconds for a set of engines to compile")
    parser.add_argument("--warm", action="store_true", help="keep the engines' compile caches")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    suite, usual, turn = SUITES[args.suite]
    is_large, engines = args.suite == "full_size", (args.engines or usual).split(",")
    if unknown := set(engines) - {"eager", "compile", "inductor", "captured", "jax", *race.OURS}:
        parser.error(f"there is no engine called {', '.join(sorted(unknown))}")
    if engines[0] in race.OURS:
        engines.insert(0, "eager")
    # The engines share the GPU's memory and the cores.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "8" if is_large else "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    make_step = functools.partial(stepper, args.precision == "tf32", is_large)
    setup = race.Setup(not args.warm, suite, bf16=is_large, device="cuda" if is_large else "cpu")
    names = args.workloads or list(importlib.import_module(suite).WORKLOADS)
    gpu, memory, peak = describe_gpu()
    together = max(1, int(memory // WORKLOAD_BYTES)) if is_large else len(names)
    print(f"{gpu}, in {'bf16' if is_large else args.precision}.\n{race.HEADING}")

    results, speedups = {}, []
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        counts = {name: pool.submit(operations, suite, name) for name in names if is_large}
        for first in range(0, len(names), together):
            deadline = time.monotonic() + args.patience
            runners = {
                name: {engine: race.Runner(make_step, engine, name, setup) for engine in engines}
                for name in names[first : first + together]
            }
            for runner in (runner for group in runners.values() for runner in group.values()):
                runner.await_first_steps(max(0, deadline - time.monotonic()))
            for name, group in runners.items():
                results[name] = race.take_turns(group, args.rounds, turn, SETTLE_SECONDS)
                speedups.append(race.report(name, results[name]))
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1))
    race.conclude(speedups)
    for name, count in counts.items():
        rates = {
            engine: 1e3 * count.result() / r["step_ms"]
            for engine, r in results[name].items()
            if "error" not in r
        }
        shares = ", ".join(f"{engine} {rate / peak:.0%}" for engine, rate in rates.items())
        print(f"{name:10} share of a large matmul's {peak / 1e12:.0f} TFLOP/s: {shares}")
    if "anfora" in engines and None in speedups:
        raise SystemExit("Anfora has failed on some workload")


if __name__ == "__main__":
    main()
