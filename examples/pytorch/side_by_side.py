"""Trains one model twice, with Anfora and in eager PyTorch, and reports the two side by side."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import anfora.torch

Batch = Sequence[Tensor]
Loss = Callable[..., Tensor]


def options(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("text", type=argparse.FileType(encoding="utf-8"), help="the text to learn")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true", help="train under autocast, and validate in f32")
    parser.add_argument("--engines", nargs="+", choices=["anfora", "eager"], default=["anfora", "eager"])
    return parser


def eager_step(model: nn.Module, optimizer: Optimizer, loss_fn: Loss, *, max_grad_norm: float) -> Loss:
    """The loop that `anfora.torch.train_step` replaces."""

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        return loss.detach()

    return step


def compare(
    args: argparse.Namespace,
    original: nn.Module,
    optimize: Callable[[nn.Module], tuple[Optimizer, LRScheduler]],
    loss_fn: Loss,
    batches: Sequence[Batch],
    held_out: Sequence[Batch],
) -> None:
    """Each engine starts from the same weights and sees the same batches. Its time includes compiling."""

    def validation_loss(model: nn.Module) -> float:
        with torch.no_grad():
            return sum(float(loss_fn(model.eval(), *batch)) for batch in held_out) / len(held_out)

    rows = [f"{'before':8} {validation_loss(original):16.4f}"]
    autocast = torch.autocast(torch.device(args.device).type, torch.bfloat16)
    training_loss = autocast(loss_fn) if args.bf16 else loss_fn
    for engine in args.engines:
        model = copy.deepcopy(original).train()
        optimizer, schedule = optimize(model)
        make_step = anfora.torch.train_step if engine == "anfora" else eager_step
        step, start = make_step(model, optimizer, training_loss, max_grad_norm=1.0), time.perf_counter()
        for number, batch in enumerate(batches, 1):
            loss = float(step(*batch))
            schedule.step()
            if number == 1 or number % max(len(batches) // 10, 1) == 0:
                print(
                    f"{engine}: step {number}, loss {loss:.4f}, {time.perf_counter() - start:.1f} s",
                    flush=True,
                )
        seconds = time.perf_counter() - start
        rows.append(f"{engine:8} {validation_loss(model):16.4f} {seconds:8.1f}")
    print(f"\n{'':8} {'validation loss':>16} {'seconds':>8}", *rows, sep="\n")
