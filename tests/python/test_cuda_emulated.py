"""Whole training steps, planned as for a GPU, whose CUDA source runs on the CPU and must agree with eager.

They need g++, and the extension from `scripts/develop --features emulator`.
"""

import copy
import ctypes
import gc
import re

import cuda_halves
import cuda_modules
import pytest
import test_torch_hazards as hazards
import test_torch_large_steps as large
import torch
from test_cuda import LAYERS, through, workloads
from torch import nn
from torch_support import Twins, eager_step, sgd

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


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "name", [n if n == "ctr" else pytest.param(n, marks=pytest.mark.slow) for n in workloads.WORKLOADS]
)
def test_nvrtc_compiles_every_kernel_of(name, bf16):
    workload = workloads.build(workloads.WORKLOADS[name], bf16)
    step = anfora.torch.train_step(workload.model, workload.optimizer, workload.loss)
    with step._rehearsing(finishes=False) as rehearsal:
        step._call(workload.batches[0], {})
    ((plan, *_),) = rehearsal.plans
    for capability in (80, 90):
        assert plan.segments[0].programs[0].native.compile_for_gpu((), capability) > 5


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


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "pointwise")) for name in cuda_halves.MODELS],
)
def test_autocast_is_as_exact_as_eager(name, optimised):
    cuda_halves.check(name, torch.bfloat16, "cpu", scale=1)


def test_sorting():
    x = torch.randint(99, (3, 700)).float()
    order, first = anfora.torch.eval_step(nn.Module(), lambda _, x: (x.argsort(stable=True), x.topk(4)[0]))(x)
    assert torch.equal(order, x.argsort(stable=True)) and torch.equal(first, x.topk(4)[0])


def test_a_memory_budget_counts_the_copies_of_inputs():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.GELU())))
    x = torch.randn(2000, 32)

    def peak(budget):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = anfora.torch.train_step(model, optimizer, through, memory_budget=budget)
        return step.peak_memory(x), int(re.findall(r"arena of (\d+)", step.explain(x))[0])

    free, _ = peak(None)
    tight, arena = peak(free // 3)
    assert arena + x.nbytes <= tight <= free // 3
    with pytest.raises(anfora.Error, match="raise the budget"):
        peak(x.nbytes)


def test_a_modules_saved_values_and_parameters_are_used_where_they_are(optimised):
    cuda_modules.check_passes_apart("cpu")


def test_a_modules_passes_hold_no_copy_of_what_is_saved():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(512, 512), nn.Tanh())))
    compiled, x = anfora.torch.compile(model)._compiled_call_impl, torch.randn(1 << 15, 512)
    with compiled._rehearsing(finishes=False) as rehearsal:
        compiled._call((x,), {})
    forward, backward = rehearsal.plans[0][0].segments[0].programs
    assert forward.plan(()).bytes >= 12 * x.nbytes
    assert max(forward.native.peak_memory(()), backward.native.peak_memory(())) < 6 * x.nbytes


def test_a_modules_own_loss(optimised):
    cuda_modules.check_own_loss("cpu")


def test_a_large_matmul_with_an_odd_side(optimised):
    """Its rows get gaps, which the loss's kernel must step over."""
    model, x, y = nn.Linear(256, 1027), torch.randn(1030, 256), torch.randint(1027, (1030,))
    eager, loss = copy.deepcopy(model), torch.autocast("cpu", torch.bfloat16)(workloads.classify)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, eager)]
    step = anfora.torch.train_step(model, optimizers[0], loss)
    assert "[1088, 1]" in step.explain(x, y)
    torch.testing.assert_close(step(x, y), eager_step(eager, optimizers[1], loss, x, y), rtol=1e-4, atol=0)
    for found, expected in zip(*(optimizer.state.values() for optimizer in optimizers), strict=True):
        difference = found["momentum_buffer"] - expected["momentum_buffer"]
        assert difference.norm() <= 2**-8 * expected["momentum_buffer"].norm()


class HostAllocator:
    def __init__(self, limit):
        self.blocks, self._limit = {}, limit

    def allocate(self, size):
        if size > self._limit:
            return None
        block = ctypes.create_string_buffer(size + 256)
        address = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.blocks[address] = block
        return address

    def free(self, address):
        del self.blocks[address]


def test_all_shapes_share_one_block_of_the_frameworks_memory(monkeypatch):
    allocator = HostAllocator(limit=8 << 20)
    device = TorchDevice.emulated_cuda(allocator)
    monkeypatch.setattr("anfora.torch._run.cache.native_device", lambda *_: device)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
    eager = copy.deepcopy(model)
    step = anfora.torch.train_step(model, sgd(model.parameters()), through, strict=True)
    optimizer, batches = (
        sgd(eager.parameters()),
        [torch.randn(rows, 32) for rows in (600, 900, 1000, 600, 700)],
    )
    for x in batches:
        torch.testing.assert_close(step(x), eager_step(eager, optimizer, through, x))
        # A shortage frees the block, and must leave the other shapes able to take it again.
        with pytest.raises(anfora.Error, match="not enough memory"):
            step(torch.randn(40_000, 32))
    step(batches[2])
    peak = step.peak_memory(batches[2])
    assert peak <= sum(map(len, allocator.blocks.values())) < 1.1 * peak
    del step
    gc.collect()
    assert not allocator.blocks
