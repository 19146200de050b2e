"""The memory and time of a rank, with the optimizer's state whole or shared out.

mpiexec -n 4 python bench/shards.py [--shard]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from mpi4py import MPI

import anfora

LAYERS, WIDTH, ROWS, STEPS = 48, 1024, 64, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shard", action="store_true")
    shard, comm, process = parser.parse_args().shard, MPI.COMM_WORLD, psutil.Process()
    weights = "".join(f"weight w{at}: f32[{WIDTH}, {WIDTH}] = normal(0, 0.03);" for at in range(LAYERS))
    body = "tanh(" * LAYERS + "x" + "".join(f" @ w{at})" for at in range(LAYERS))
    before = process.memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.anf").write_text(f"{weights} fn main(x: f32[n, {WIDTH}]) {{ {body} }}")
        model = anfora.load(path, threads=1)
    trainer = anfora.Trainer(model, "mse", anfora.optim.AdamW(lr=1e-4), comm=comm, shard=shard)
    x, seconds = np.random.default_rng(comm.rank).standard_normal((ROWS, WIDTH), np.float32), []
    for _ in range(STEPS):
        start, loss = time.perf_counter(), trainer.step(x, x)
        seconds.append(time.perf_counter() - start)
    most = comm.reduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, MPI.MAX)
    if comm.rank == 0:
        print(f"weights {4 * LAYERS * WIDTH**2 / 1e6:.0f} MB, peak {most / 1e6:.0f} MB")
        print(f"{np.median(seconds) * 1e3:.0f} ms a step, loss {loss:.6f}")


if __name__ == "__main__":
    main()
