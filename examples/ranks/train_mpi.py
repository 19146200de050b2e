"""Trains the digits classifier on MPI ranks, with no PyTorch. It resumes on any number of them.

mpiexec -n 2 python examples/ranks/train_mpi.py digits.safetensors
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import anfora

DIGITS, BATCH = Path(__file__).parent.parent / "digits", 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    args, comm = parser.parse_args(), MPI.COMM_WORLD
    table = np.loadtxt(DIGITS / "digits.csv", np.float32, delimiter=",", skiprows=1)

    model = anfora.load(DIGITS / "model.anf", threads=1)
    trainer = anfora.Trainer(model, "cross-entropy", anfora.optim.AdamW(lr=3e-3), comm=comm)
    if args.checkpoint.exists():
        trainer.restore(args.checkpoint)

    for epoch in range(trainer.examples // len(table), args.epochs):
        # Every rank finds the same order, and takes its own rows of each batch.
        order = np.random.default_rng(epoch).permutation(len(table))
        for start in range(trainer.examples % len(table), len(table), BATCH):
            rows = table[order[start : start + BATCH][comm.rank :: comm.size]]
            loss = trainer.step(rows[:, :-1], rows[:, -1])
        if comm.rank == 0:
            trainer.save(args.checkpoint)
            print(f"epoch {epoch + 1}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
