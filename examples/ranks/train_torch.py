"""Trains a PyTorch classifier of digits on a process group. It resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/ranks/train_torch.py digits.pt
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anfora.torch

DIGITS, BATCH = Path(__file__).parent.parent / "digits", 64


def save(state: dict[str, object], path: Path) -> None:
    """The old checkpoint stays until the new one is whole."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    table = torch.from_numpy(np.loadtxt(DIGITS / "digits.csv", np.float32, delimiter=",", skiprows=1))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epochs"]
    step = anfora.torch.train_step(
        model, optimizer, lambda model, x, y: F.cross_entropy(model(x), y), process_group=dist.group.WORLD
    )

    for epoch in range(done, args.epochs):
        # Every rank finds the same order, and takes its own rows of each batch.
        order = torch.randperm(len(table), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(BATCH):
            rows = table[batch[rank::ranks]]
            loss = step(rows[:, :-1] / 16, rows[:, -1].long())
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epochs": epoch + 1}
            save(state, args.checkpoint)
            print(f"epoch {epoch + 1}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
