"""Whole training steps, planned as for a GPU, whose CUDA source runs on the CPU and must agree with eager.

They need g++, and the extension from `scripts/develop --features emulator`.
"""

import pytest
import test_torch_hazards as hazards
import test_torch_large_steps as large
import torch
from test_cuda import LAYERS, through, workloads
from torch import nn
from torch_support import Twins, eager_step

import anfora.torch
from anfora._native import TorchDevice

pytestmark = pytest.mark.skipif(
    not hasattr(TorchDevice, "emulated_cuda"), reason="needs the feature `emulator`"
)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("anfora.torch._run.cache.native_device", lambda *_: TorchDevice.emulated_cuda())


@pytest.fixture
def optimised(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O1 -march=native -fno-sanitize=signed-integer-overflow,shift")


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name, optimised):
    """The optimizer's state holds every gradient, and the next loss depends on every update."""
    compiled, eager = both = (
        workloads.build(workloads.WORKLOADS[name]),
        workloads.build(workloads.WORKLOADS[name]),
    )
    step = anfora.torch.train_step(compiled.model, compiled.optimizer, compiled.loss)
    expected = eager_step(eager.model, eager.optimizer, eager.loss, *eager.batches[0])
    torch.testing.assert_close(step(*eager.batches[0]), expected, rtol=1e-4, atol=0)
    found, expected = (workload.optimizer.state_dict()["state"] for workload in both)
    assert found.keys() == expected.keys()
    for slot in next(iter(expected.values())):
        # A gradient that is zero but for rounding, as that of attention's key bias, is judged by the others.
        slack = 1e-5 * max(state[slot].norm() for state in expected.values())
        for at, state in expected.items():
            assert (found[at][slot] - state[slot]).norm() <= 5e-3 * state[slot].norm() + slack, (at, slot)
    torch.testing.assert_close(*(w.loss(w.model, *w.batches[0]) for w in both), rtol=1e-3, atol=0)


@pytest.mark.parametrize("make", hazards.CASES)
def test_hazards(make):
    hazards.test_three_steps_agree_with_eager(make)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("large")) for name in LAYERS]
)
def test_layers(name):
    make, shape = LAYERS[name]
    model = make()
    Twins(model, through).train(torch.randn(shape, dtype=next(model.parameters()).dtype), steps=2)


@pytest.mark.parametrize("name", large.CONVOLUTIONS)
def test_convolutions(name, optimised):
    large.test_convolutions(name)


@pytest.mark.parametrize(("rows", "width", "used"), [(50, 6, 7), (9000, 16, 300), (70000, 1, 70000)])
def test_embeddings(rows, width, used):
    Twins(nn.Embedding(rows, width), through).train(torch.randint(used, (40, 25)) * (rows // used), steps=2)


def test_dropout_equals_the_cpus(monkeypatch):
    def losses():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(33, 300), nn.Dropout(0.4), nn.Linear(300, 5))
        step = anfora.torch.train_step(model, torch.optim.SGD(model.parameters(), 0.1), through)
        return [step(torch.randn(100, 33)).item() for _ in range(3)]

    found = losses()
    monkeypatch.undo()
    assert found == pytest.approx(losses(), rel=1e-4)


def test_sorting():
    x = torch.randint(99, (3, 700)).float()
    order, first = anfora.torch.eval_step(nn.Module(), lambda _, x: (x.argsort(stable=True), x.topk(4)[0]))(x)
    assert torch.equal(order, x.argsort(stable=True)) and torch.equal(first, x.topk(4)[0])
