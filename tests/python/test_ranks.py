"""Several processes on loopback, under the real launchers, against one process on the whole batch."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F

import anfora
import anfora.torch

RANKS, EXAMPLES = Path(__file__).parent / "ranks", Path(__file__).parents[2] / "examples/ranks"
# From the package `mpich`, whose library mpi4py finds beside it.
MPIEXEC = Path(sys.prefix) / "bin/mpiexec"

MLP = """
weight w1: f32[5, 1100] = normal(0, 0.5);
weight w2: f32[1100, 1000] = normal(0, 0.03);
weight w3: f32[1000, 3] = normal(0, 0.03);
fn main(x: f32[n, 5]) -> (y) { tanh(tanh(x @ w1) @ w2) @ w3 }
"""


def launch(launcher, ranks, *script):
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    if launcher == "torch":
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command.append(f"--nproc-per-node={ranks}")
    elif launcher == "accelerate":
        # With this flag it starts the processes itself, and each finds that it has no GPU.
        command = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            f"--num_processes={ranks}",
        ]
        with socket.create_server(("127.0.0.1", 0)) as unused:
            command += ["--main_process_ip=127.0.0.1", f"--main_process_port={unused.getsockname()[1]}"]
    else:
        command = [MPIEXEC, "-n", str(ranks), sys.executable]
    return subprocess.Popen(
        [*command, *script], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(job, succeeds=True):
    try:
        output = job.communicate(timeout=240)[0]
    finally:
        job.terminate()
    assert (job.returncode == 0) == succeeds, output
    return output


@pytest.mark.parametrize(("ranks", "checks"), [(2, "all"), (4, "some")])
def test_a_process_group_matches_one_process(ranks, checks):
    assert finish(launch("torch", ranks, RANKS / "on_torch.py", checks)).count("is done") == ranks


def test_ranks_on_emulated_gpus(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O1")
    assert finish(launch("torch", 2, RANKS / "on_torch.py", "emulated")).count("is done") == 2


@pytest.mark.needs("a GPU")
@pytest.mark.parametrize("checks", ["all", "nccl"])
def test_ranks_on_gpus(checks):
    """Gloo lets ranks share a GPU, and NCCL does not."""
    ranks = torch.cuda.device_count() if checks == "nccl" else 2
    assert finish(launch("torch", ranks, RANKS / "on_torch.py", "cuda", checks)).count("is done") == ranks


def test_a_compiled_module_inside_ddp_and_fsdp():
    assert finish(launch("torch", 2, RANKS / "in_wrappers.py")).count("is done") == 2


@pytest.mark.slow
def test_trainer_under_accelerate_launch():
    assert finish(launch("accelerate", 2, RANKS / "under_trainer.py")).count("is done") == 2


@pytest.fixture
def batches(tmp_path):
    torch.manual_seed(0)
    batches = [(torch.randn(rows, 5), torch.randint(3, (rows,))) for rows in [8, 8, 8, 7, 3, 1, 6]]
    batches[1][1][1::2] = batches[6][1][1] = -100
    arrays = {
        f"{name}{at}": x.numpy()
        for at, batch in enumerate(batches)
        for name, x in zip("xy", batch, strict=True)
    }
    np.savez(tmp_path / "batches.npz", **arrays)
    (tmp_path / "mlp.anf").write_text(MLP)
    return batches


@pytest.mark.parametrize(("ranks", "how"), [(2, "trains"), (4, "trains"), (4, "trains_in_shards")])
def test_mpi_ranks_match_one_process(tmp_path, batches, ranks, how):
    finish(launch("mpi", ranks, RANKS / "on_mpi.py", tmp_path, how))
    assert_matches_one_process(tmp_path, batches)


def assert_matches_one_process(tmp_path, batches):
    found = np.load(tmp_path / "results.npz")
    first = anfora.load(tmp_path / "mlp.anf", seed=0).weights
    w1, w2, w3 = weights = [torch.tensor(value, requires_grad=True) for value in first.values()]
    optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.9)
    for at, (x, y) in enumerate(batches):
        loss = F.cross_entropy(torch.tanh(torch.tanh(x @ w1) @ w2) @ w3, y)
        assert found["losses"][at] == pytest.approx(loss.item(), abs=1e-5)
        labels = sum((y >= 0).sum() for _, y in batches[at - at % 2 :][:2])
        (loss * (y >= 0).sum() / labels).backward()
        if at % 2 or at == 6:
            assert torch.nn.utils.clip_grad_norm_(weights, 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in zip(first, weights, strict=True):
        np.testing.assert_allclose(found[name], weight.detach(), rtol=1e-6, atol=1e-7)
    assert found["examples"] == 41


def test_a_silent_mpi_rank_ends_the_job(tmp_path, batches):
    job = launch("mpi", 2, RANKS / "on_mpi.py", tmp_path, "waits_for_a_silent_rank")
    assert "rank 0 has lost touch with the others: some rank has not answered in 3 s" in finish(
        job, succeeds=False
    )


def read(checkpoint):
    """Its epochs, and its weights."""
    if checkpoint.suffix == ".pt":
        state = torch.load(checkpoint)
        return state["epochs"], state["model"]
    trainer = anfora.Trainer.load(checkpoint)
    return trainer.examples // 1797, {
        name: torch.tensor(value) for name, value in trainer.model.weights.items()
    }


@pytest.mark.parametrize(("launcher", "name"), [("mpi", "run.safetensors"), ("torch", "run.pt")])
def test_a_killed_rank_is_survived_on_other_numbers_of_ranks(tmp_path, launcher, name):
    script, checkpoint = EXAMPLES / f"train_{launcher}.py", tmp_path / name
    job = launch(launcher, 2, script, checkpoint, "--epochs=100000")
    assert any(line.startswith("epoch 2:") for line in job.stdout)
    workers = [p for p in psutil.Process(job.pid).children(recursive=True) if str(script) in p.cmdline()]
    workers[-1].send_signal(signal.SIGKILL)
    finish(job, succeeds=False)

    copy, done = Path(shutil.copy(checkpoint, tmp_path / f"copy-{name}")), read(checkpoint)[0]
    assert done >= 2
    jobs = [
        launch(launcher, ranks, script, path, f"--epochs={done + 1}")
        for ranks, path in [(3, checkpoint), (1, copy)]
    ]
    for job in jobs:
        assert re.findall(r"^epoch (\d+):", finish(job), re.MULTILINE) == [str(done + 1)]
    torch.testing.assert_close(read(checkpoint), read(copy), rtol=1e-4, atol=1e-4)


def test_what_is_no_group_is_refused(tmp_path):
    (tmp_path / "mlp.anf").write_text(MLP)
    with pytest.raises(anfora.Error, match="must be an mpi4py intracommunicator"):
        anfora.Trainer(anfora.load(tmp_path / "mlp.anf"), comm=4)
    model = torch.nn.Linear(2, 2)
    with pytest.raises(anfora.Error, match="must be a group that this process is in"):
        anfora.torch.train_step(model, torch.optim.SGD(model.parameters()), process_group=4)
