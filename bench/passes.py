"""What each of MindSpore's passes changes on a step that has its pattern.

python bench/passes.py [--rounds 9]
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
import turns
import workloads
from torch import Tensor, nn
from workloads import Workload

import anfora.torch

MakeOptimizer = Callable[[Iterable[Tensor]], torch.optim.Optimizer]


def mlp_with(optimizer: MakeOptimizer) -> Workload:
    made = workloads.mlp()
    return replace(made, optimizer=optimizer(made.model.parameters()))


def segmentation() -> Workload:
    """A Dice loss on a softmax over the channels, at a temperature."""
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 1))

    def loss(model: nn.Module, x: Tensor, masks: Tensor) -> Tensor:
        shares: Tensor = (model(x) / 2).softmax(1)
        return 1 - 2 * (shares * masks).sum() / (shares.square() + masks).sum()

    batches = workloads.draw(lambda: (torch.randn(4, 3, 64, 64), torch.rand(4, 16, 64, 64).round()))
    return Workload(model, workloads.adamw(model, 1e-3), loss, batches)


def gradient_penalty() -> Workload:
    def total(model: nn.Module, x: Tensor) -> Tensor:
        outputs: Tensor = model(x)
        return outputs.square().sum()

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        slopes: Tensor = torch.func.grad(partial(total, model))(x)
        return workloads.classify(model, x, y) + slopes.square().mean()

    return replace(workloads.mlp(), loss=loss)


CASES: list[tuple[str, str, Callable[[], Workload]]] = [
    ("layer_norm_grad_split", "gpt", workloads.gpt),
    ("softmax_grad_ext_fusion_v3", "segmentation", segmentation),
    ("momentum_unify_output", "mlp, Momentum", partial(mlp_with, partial(torch.optim.SGD, momentum=0.9))),
    ("rmsprop_unify_output", "mlp, RMSprop", partial(mlp_with, partial(torch.optim.RMSprop, lr=1e-4))),
    (
        "centered_rmsprop_unify_output",
        "mlp, centered RMSprop",
        partial(mlp_with, partial(torch.optim.RMSprop, lr=1e-4, centered=True)),
    ),
    ("ftrl_unify_output", "mlp, FTRL", partial(mlp_with, anfora.torch.FTRL)),
    ("split_assign", "resnet", workloads.resnet),
    ("expand_updates", "mlp, AdamW", workloads.mlp),
    ("grad_partial_transform", "mlp with a gradient penalty", gradient_penalty),
]


def kernels_and_bytes(made: Workload, disable: list[str]) -> tuple[int, int]:
    step = anfora.torch.train_step(made.model, made.optimizer, made.loss, disable=disable)
    page = step.explain(*made.batches[0]).html()
    report = json.loads(re.findall(r'type="application/json">(.*)</script>', page)[0])
    return len(report["kernels"]), report["arena"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(
        "| Pass | Step | Kernels, on / off | Arena in MB, on / off | Time, off over on |\n" + "|---" * 5 + "|"
    )
    for name, title, make in CASES:
        made = workloads.build(make)
        (kernels, arena), (kernels_off, arena_off) = (kernels_and_bytes(made, off) for off in ([], [name]))
        steps = [turns.compiled(made, disable=[name]), turns.compiled(made)]
        time = turns.ratio(*turns.take_turns(steps, args.rounds))
        arenas = f"{arena / 1e6:.2f} / {arena_off / 1e6:.2f}"
        print(f"| `{name}` | {title} | {kernels} / {kernels_off} | {arenas} | {time:.2f} |", flush=True)


if __name__ == "__main__":
    main()
