"""Save the small race's steps for `sweeps.rs`, each with a batch and PyTorch's loss on it.

PYTHONPATH=bench python crates/bench/examples/export_workloads.py FOLDER [WORKLOAD ...]
"""

import sys
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, build

import anfora.torch


def export(name: str, folder: Path) -> None:
    workload = build(WORKLOADS[name])
    batch = workload.batches[0]
    loss = workload.loss(workload.model, *batch).detach()
    np.savez(folder / f"{name}.npz", *(tensor.numpy() for tensor in (*batch, loss)))
    step = anfora.torch.train_step(workload.model, workload.optimizer, workload.loss, strict=True)
    step.export(folder / f"{name}.anfora", *batch)


if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        export(name, Path(sys.argv[1]))
