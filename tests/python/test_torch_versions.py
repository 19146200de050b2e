"""On a version of PyTorch that has not been tested, a self-check decides whether anything is compiled."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_loops import batches, classify, net, sgd
from torch_support import Twins

import anfora.torch
from anfora.torch import _private, _versions
from anfora.torch._run.program import Program
from anfora.torch._tape.results import FAKES


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(_versions, "TESTED", ())
    _versions._fault.cache_clear(), _versions._warn.cache_clear()
    yield
    _versions._fault.cache_clear()


def test_a_check_that_passes_runs_once_and_leaves_no_trace(monkeypatch):
    model, checks, check = net(), [], _versions._check
    monkeypatch.setattr(_versions, "_check", lambda compile: checks.append(check(compile)))
    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.inference_mode(), torch.autocast("cpu"):
        warnings.simplefilter("error", RuntimeWarning)
        anfora.torch.compile(model)
    assert torch.equal(state, torch.get_rng_state())
    assert Twins(net(), classify, strict=True).train(*batches(count=1)[0]).step.captures == 1
    assert len(checks) == 1


def wrong_results(monkeypatch):
    run = Program.run
    monkeypatch.setattr(Program, "run", lambda *args: [2 * y for y in run(*args)])


def a_missing_name(monkeypatch):
    monkeypatch.setattr(_private, "MISSING", [])
    monkeypatch.setattr(_private, "saved_tensor_hooks", _private._find("torch._C._no_such_name"))


@pytest.mark.parametrize("break_it", [wrong_results, a_missing_name])
def test_a_check_that_fails_leaves_everything_to_pytorch(break_it, monkeypatch):
    break_it(monkeypatch)
    (batch,) = batches(count=1)
    with pytest.warns(RuntimeWarning, match="self-check fails") as said:
        assert Twins(net(), classify, max_grad_norm=0.1).train(*batch, steps=3).step.captures == 0
        optimizer = anfora.torch.compile(sgd(model := anfora.torch.compile(net())))
        classify(model, *batch).backward()
        optimizer.step()
    assert len(said) == 1 and model._compiled_call_impl.captures == 0
    with pytest.raises(anfora.Error, match="self-check fails"):
        anfora.torch.compile(net(), strict=True)


WITHOUT_PRIVATE_NAMES = """
import pkgutil, torch

def lacking(path):
    raise AttributeError(path)

pkgutil.resolve_name = lacking
import anfora.torch
anfora.torch._versions.TESTED = ()
model, x = torch.nn.Linear(2, 2), torch.ones(2)
expected = model(x).sum()
step = anfora.torch.train_step(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).sum())
assert step(x) == expected
"""


def test_a_version_without_any_of_the_private_names_still_trains():
    run = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "self-check fails (it lacks torch._assert_async" in run.stderr


def test_a_gru_cell_on_a_gpu_has_a_fake_result():
    with FakeTensorMode(allow_fallback_kernels=False):
        operands = [torch.empty(shape, device="cuda:0") for shape in [(5, 8), (5, 16), (48, 8), (48, 16)]]
        state = FAKES[torch.ops.aten.gru_cell.default](*operands)
    assert (state.shape, state.device) == (operands[1].shape, operands[1].device)
