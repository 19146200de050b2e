"""What each of MindSpore's passes changes on a step that has its pattern.

python bench/passes.py [--rounds 9]
"""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import turns
import workloads
from torch import Tensor, nn
from workloads import Workload

import anfora
import anfora.torch
from anfora import optim

# Given the passes to switch off, it makes a step, and that step's report page.
Case = Callable[[list[str]], tuple[turns.Step, str]]


def from_pytorch(make: Callable[[], Workload], disable: list[str]) -> tuple[turns.Step, str]:
    made = workloads.build(make)
    step = anfora.torch.train_step(made.model, made.optimizer, made.loss, disable=disable)
    return partial(step, *made.batches[0]), step.explain(*made.batches[0]).html()


def from_a_file(optimizer: Callable[[], Any], disable: list[str]) -> tuple[turns.Step, str]:
    """The optimizers' passes act on updates in place, which a recorded PyTorch step does not have."""
    model = anfora.load(Path(__file__).parents[1] / "examples/digits/model.anf", disable=disable)
    trainer, random = anfora.Trainer(model, "cross-entropy", optimizer()), np.random.default_rng(0)
    batch = random.random((32, 64), dtype=np.float32), random.integers(10, size=32)
    return partial(trainer.step, *batch), trainer.explain(*batch)


def slot_attention() -> Workload:
    """Slots compete for each token, so the softmax runs across the order of memory."""
    model = nn.ModuleDict(
        {"slots": nn.Embedding(16, 32), "key": nn.Linear(32, 32), "head": nn.Linear(512, 10)}
    )

    def loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
        shares = (model.slots.weight @ model.key(x).mT * 32**-0.5).softmax(1)
        return workloads.classify(model.head, (shares @ x).flatten(1) / 16, y)

    batches = workloads.draw(lambda: (torch.randn(32, 256, 32), torch.randint(10, (32,))))
    return Workload(model, workloads.adamw(model, 1e-3), loss, batches)


def gradient_penalty() -> Workload:
    def total(model: nn.Module, x: Tensor) -> Tensor:
        outputs: Tensor = model(x)
        return outputs.square().sum()

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        slopes: Tensor = torch.func.grad(partial(total, model))(x)
        return workloads.classify(model, x, y) + slopes.square().mean()

    return replace(workloads.mlp(), loss=loss)


CASES: list[tuple[str, str, Case]] = [
    ("layer_norm_grad_split", "gpt", partial(from_pytorch, workloads.gpt)),
    ("softmax_grad_ext_fusion_v3", "slot attention", partial(from_pytorch, slot_attention)),
    ("momentum_unify_output", "digits, Momentum", partial(from_a_file, optim.Momentum)),
    (
        "rmsprop_unify_output",
        "digits, RMSProp",
        partial(from_a_file, partial(optim.RMSProp, lr=1e-4, momentum=0.9)),
    ),
    (
        "centered_rmsprop_unify_output",
        "digits, centered RMSProp",
        partial(from_a_file, partial(optim.RMSProp, lr=1e-4, momentum=0.9, centered=True)),
    ),
    ("ftrl_unify_output", "digits, FTRL", partial(from_a_file, optim.FTRL)),
    ("expand_updates", "digits, AdamW", partial(from_a_file, optim.AdamW)),
    ("split_assign", "resnet", partial(from_pytorch, workloads.resnet)),
    ("grad_partial_transform", "mlp with a gradient penalty", partial(from_pytorch, gradient_penalty)),
]


def count_kernels(report: dict[str, Any]) -> int:
    """Those inside loops count too."""
    code = "".join(step["code"] for step in report["kernels"])
    return len(re.findall(r"^ *(kernel|matmul|attention|scatter) ", code, re.MULTILINE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(
        "| Pass | Step | Kernels, on / off | Arena in kB, on / off | Time, off over on |\n" + "|---" * 5 + "|"
    )
    for name, title, case in CASES:
        steps, pages = zip(case([]), case([name]), strict=True)
        on, off = (
            json.loads(re.findall(r'type="application/json">(.*)</script>', page)[0]) for page in pages
        )
        kernels = f"{count_kernels(on)} / {count_kernels(off)}"
        arenas = f"{on['arena'] / 1e3:,.0f} / {off['arena'] / 1e3:,.0f}"
        time = turns.ratio(*turns.take_turns(steps[::-1], args.rounds))
        print(f"| `{name}` | {title} | {kernels} | {arenas} | {time:.2f} |", flush=True)


if __name__ == "__main__":
    main()
