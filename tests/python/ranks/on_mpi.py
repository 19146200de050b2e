"""One rank under mpiexec, with no PyTorch. Rank 0 leaves its results for the test to compare."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import anfora

sys.modules["torch"] = None
comm, folder = MPI.COMM_WORLD, Path(sys.argv[1])
data = np.load(folder / "batches.npz")
batches = [[data[f"{name}{at}"][comm.rank :: comm.size] for name in "xy"] for at in range(len(data) // 2)]


def trainer_for(name="mlp.anf", **options):
    model = anfora.load(folder / name, seed=comm.rank, threads=1)
    return anfora.Trainer(model, optimizer=anfora.optim.SGD(lr=0.05, momentum=0.9), comm=comm, **options)


def trains(shard=False):
    trainer, losses = trainer_for(max_grad_norm=0.1, accumulate=2, shard=shard), []
    for x, y in batches:
        for bad, cause in [
            ((x, y + 5), "label"),
            ((x * np.inf, y), "not finite"),
            ((x,), "expected 2 arrays"),
        ]:
            with pytest.raises(anfora.Error, match=f"rank 0 cannot go on.*{cause}" if comm.rank else cause):
                trainer.step(*((x, y) if comm.rank else bad))
        losses.append(trainer.step(x, y))
        if shard and trainer.steps == 3:
            trainer.save(folder / "half.anfora")
            trainer = anfora.Trainer.load(folder / "half.anfora", threads=1, comm=comm, shard=True)
        elif not shard and trainer.steps == 1:
            with pytest.raises(anfora.Error, match="between the micro-batches"):
                trainer.save(folder / "early.anfora")
    trainer.flush()
    weights = dict(trainer.model.weights)
    assert len(set(comm.allgather(b"".join(weight.tobytes() for weight in weights.values())))) == 1
    if comm.rank == 0:
        np.savez(folder / "results.npz", losses=losses, examples=trainer.examples, **weights)


def trains_in_shards():
    trains(shard=True)


def waits_for_a_silent_rank():
    trainer = trainer_for(timeout=3)
    if comm.rank == 1:
        time.sleep(600)
    trainer.step(*batches[0])


globals()[sys.argv[2]]()
