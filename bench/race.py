"""Race training engines on the same steps, side by side in one run.

    python race.py [WORKLOAD ...] [--suite workloads|full_size|ragged] [--bf16] [--engines ...] [--json FILE]

Each engine lives in a process of its own and they take turns, so a noisy machine slows all
alike. An engine whose first losses differ from eager PyTorch's is reported and not ranked.
`anfora` is `train_step`. `anfora-module` compiles the module alone, inside an eager loop, as a framework
would. `anfora-loop` compiles that whole loop's body, with a loss weight that Python changes at every call.
Needs: torch, transformers, jax, optax, and a C++ compiler for the `inductor` engine.
"""

import argparse
import importlib
import itertools
import json
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

NAMES = ["mlp", "gpt", "bert", "lora", "resnet", "lstm", "ctr", "pinn"]
OURS = ("anfora", "anfora-module", "anfora-loop")
CHECKED_STEPS = 4
TURN_SECONDS = 0.5
SETTLE_SECONDS = 0.25  # lets the last engine's worker threads stop spinning
HEADING = f"{'workload':10} {'engine':13} {'step ms':>9} {'vs best':>10} {'first s':>9} {'extra MB':>9}"

Result = dict[str, Any]
Stepper = Callable[[str, str, Any], Callable[[int], float]]


class Setup(NamedTuple):
    # Whether the engines start without their compile caches.
    cold: bool
    # A module with a table of workloads.
    suite: str = "workloads"
    bf16: bool = False
    # Where the workload is built. Its memory is what counts.
    device: str = "cpu"


def stepper(engine: str, name: str, workload: Any) -> Callable[[int], float]:
    import torch

    model, optimizer, batches = workload.model, workload.optimizer, workload.batches
    if engine == "jax":
        import jax_twins

        return jax_twins.stepper(name, workload)
    if engine == "anfora":
        import anfora.torch

        compiled = anfora.torch.train_step(
            model, optimizer, workload.loss, max_grad_norm=workload.max_grad_norm, strict=True
        )
        return lambda index: float(compiled(*batches[index]))

    if workload.images and not engine.startswith(
        "anfora"
    ):  # the layout that PyTorch's CPU tuning guide advises
        model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), *rest) for x, *rest in batches]
    loss_of, update = workload.loss, optimizer.step
    if engine == "inductor":
        loss_of = torch.compile(loss_of)
        if not optimizer.defaults.get("fused"):
            update = torch.compile(update)

    calls = itertools.count()

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        (loss * (1 + 1e-6 * next(calls)) if engine == "anfora-loop" else loss).backward()
        if workload.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.max_grad_norm, foreach=True)
        update()
        return loss

    if engine == "anfora-module":
        importlib.import_module("anfora.torch").compile(model, strict=True)
    body = (
        importlib.import_module("anfora.torch").compile(step, strict=True)
        if engine == "anfora-loop"
        else step
    )
    return lambda index: body(*batches[index]).item()


def preload(engine: str) -> None:
    """Import an engine's libraries, so that they count toward neither its time nor its memory."""
    importlib.import_module("torch._dynamo")
    importlib.import_module({"jax": "jax_twins", "anfora": "anfora.torch"}.get(engine.split("-")[0], "torch"))


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def peak_meter(device: str) -> Callable[[], float]:
    """Gives the most megabytes that have been in use since this call, beyond those in use at it."""
    import torch

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - allocated) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    resident = megabytes("VmRSS")
    return lambda: megabytes("VmHWM") - resident


def serve(stepper: Stepper, engine: str, name: str, pipe: Connection, setup: Setup) -> None:
    with tempfile.TemporaryDirectory() as cache:
        if setup.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = cache
        try:
            import workloads

            preload(engine)
            make = importlib.import_module(setup.suite).WORKLOADS[name]
            workload = workloads.build(make, setup.bf16, setup.device)
            extra_megabytes, start = peak_meter(setup.device), time.perf_counter()
            step = stepper(engine, name, workload)
            order = itertools.cycle(range(len(workload.batches)))
            losses = [step(next(order))]
            first = time.perf_counter() - start
            losses += [step(next(order)) for _ in range(CHECKED_STEPS - 1)]
        except Exception as error:
            pipe.send({"error": f"{type(error).__name__}: {error}"[:300]})
            return
        tolerance = 0.15 if workload.random else 0.03 if setup.bf16 else 2e-3
        pipe.send({"first_s": first, "losses": losses, "tolerance": tolerance})
        while seconds := pipe.recv():
            times: list[float] = []
            while len(times) < 2 or sum(times) < seconds:
                start = time.perf_counter()
                step(next(order))
                times.append(time.perf_counter() - start)
            pipe.send(statistics.median(times))
        pipe.send(extra_megabytes())


class Runner:
    """One engine on one workload, in a process of its own."""

    def __init__(self, stepper: Stepper, engine: str, name: str, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(stepper, engine, name, far_end, setup))
        self.process.start()
        far_end.close()
        self.result: Result = {}

    def await_first_steps(self, seconds: float | None = None) -> "Runner":
        try:
            self.result = self.pipe.recv() if self.pipe.poll(seconds) else {"error": "out of time"}
        except EOFError:
            self.result = {"error": "the process died"}
        if "error" in self.result:
            self.process.kill()
        return self


def take_turns(
    runners: dict[str, Runner], rounds: int, turn: float = TURN_SECONDS, settle: float = SETTLE_SECONDS
) -> dict[str, Result]:
    """The first engine that runs gives the losses that the others must match."""
    medians: dict[Runner, list[float]] = {r: [] for r in runners.values() if "error" not in r.result}
    for _ in range(rounds):
        for runner, times in medians.items():
            time.sleep(settle)
            runner.pipe.send(turn)
            times.append(runner.pipe.recv())
    for runner, times in medians.items():
        runner.pipe.send(0)
        result = runner.result
        result |= {"step_ms": 1e3 * statistics.median(times), "extra_mb": runner.pipe.recv()}
        runner.process.join()
        expected = next(iter(medians)).result["losses"]
        if not all(
            math.isclose(a, b, rel_tol=result["tolerance"])
            for a, b in zip(result["losses"], expected, strict=True)
        ):
            result["error"] = f"losses {result['losses']} differ from {expected}"
    return {engine: runner.result for engine, runner in runners.items()}


def race(name: str, engines: list[str], rounds: int, setup: Setup) -> dict[str, Result]:
    return take_turns({e: Runner(stepper, e, name, setup).await_first_steps() for e in engines}, rounds)


def report(name: str, results: dict[str, Result]) -> float | None:
    """Print one workload's rows; return anfora's speed-up over the fastest peer."""
    ranked = {engine: r for engine, r in results.items() if "error" not in r}
    best = min(r["step_ms"] for engine, r in ranked.items() if engine not in OURS)
    for engine, r in results.items():
        cells = r.get("error") or (
            f"{r['step_ms']:9.3f} {best / r['step_ms']:9.2f}x {r['first_s']:9.2f} {r['extra_mb']:9.0f}"
        )
        print(f"{name:10} {engine:13} {cells}", flush=True)
    return best / ranked["anfora"]["step_ms"] if "anfora" in ranked else None


def conclude(speedups: list[float | None]) -> None:
    if ran := [s for s in speedups if s]:
        print(
            f"anfora over the fastest peer, {len(ran)} of {len(speedups)} workloads: "
            f"geometric mean {statistics.geometric_mean(ran):.2f}x, worst {min(ran):.2f}x"
        )


def spin() -> None:
    while True:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--suite", default="workloads", help="a module with a WORKLOADS table")
    parser.add_argument("--bf16", action="store_true", help="every engine runs under torch.autocast")
    parser.add_argument("--engines", default="eager,inductor,jax,anfora")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--warm", action="store_true", help="keep the engines' compile caches")
    parser.add_argument("--busy", action="store_true", help="keep another process busy meanwhile")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    engines = list(dict.fromkeys(["eager", *args.engines.split(",")]))
    if unknown := set(engines) - {"eager", "inductor", "jax", *OURS}:
        parser.error(f"there is no engine called {', '.join(sorted(unknown))}")
    if args.suite != "workloads" or args.bf16:  # JAX has twins of the small f32 steps only
        engines = [engine for engine in engines if engine != "jax"]
    if args.busy:
        multiprocessing.get_context("spawn").Process(target=spin, daemon=True).start()
    print(HEADING)
    results, speedups = {}, []
    for name in args.workloads or importlib.import_module(args.suite).WORKLOADS:
        results[name] = race(name, engines, args.rounds, Setup(not args.warm, args.suite, args.bf16))
        speedups.append(report(name, results[name]))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    conclude(speedups)


if __name__ == "__main__":
    main()
