"""What a checkpoint changes outside itself is changed as often as in eager code."""

import collections
import contextlib
import copy
import functools
import io
import itertools
import logging
import queue
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.distributed import _composable as composable
from torch.utils.checkpoint import checkpoint
from torch_loops import as_eager, is_skipped, sgd

import anfora.torch


class Stateful(nn.Module):
    """It has a side effect before PyTorch's last saved tensor, and one after it that is not repeated."""

    def __init__(self, how):
        super().__init__()
        self.how, self.linear, self.norm = how, nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("late", torch.zeros(()))
        self.calls, self.history, self.running = 0, [], torch.zeros(())
        if how == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.linear)
        if how == "observer":
            self.norm = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()

    def forward(self, x):
        x = self.linear(x + randn(6))
        match self.how:
            case "batch norm" | "observer":
                x = self.norm(x)
            case "after a read" if x.sum().item():
                x = self.norm(x)
            case "assignment":
                self.total = self.total + x.detach().mean()
            case "data":
                self.total.data = self.total + x.detach().mean()
            case "counter":
                self.calls += 1
                return (x + self.calls % 3 / 4).tanh()
            case "list":
                self.history.append(len(x))
                return x.tanh()
            case "plain tensor":
                self.running = self.running + x.detach().mean()
                return x.tanh()
        x = x.tanh()
        self.late += 1
        return x


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("how", "where"),
    [
        *(("batch norm", where) for where in ("module", "step", "around", "nested")),
        *((how, "module") for how in ("spectral norm", "observer", "after a read", "assignment", "data")),
        ("spectral norm", "around"),
        *(("counter", where) for where in ("module", "step", "around", "nested")),
        ("list", "module"),
        ("plain tensor", "module"),
    ],
)
@as_eager
def test_a_checkpoint_repeats_its_writes(lib, how, where, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Linear(6, 6), Stateful(how)

        def forward(self, x):
            def inner(x):
                return checkpoint(self.block, x, use_reentrant=not reentrant).sin()

            if where == "nested":
                x = inner(self.first(x))
            return checkpoint(
                inner if where == "nested" else self.block, self.first(x), use_reentrant=reentrant
            )

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    optimizer = sgd(model := Model())
    if where == "step":
        step = lib.compile(step)
    else:
        lib.compile(model.block if where == "around" else model)
    for _ in range(4):
        step(randn(5, 6))
    return model, randn(3), model.block.calls, model.block.history, model.block.running


CALLS, LOSSES = 0, []


class Tally:
    everywhere = 0

    def __init__(self):
        self.sizes = {"rows": []}

    def add(self, x):
        self.sizes["rows"].append(len(x))


def count_call():
    global CALLS
    CALLS += 1


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("how", "where"),
    [
        *((how, "module") for how in ("global", "list", "closure", "object", "argument", "class")),
        *((how, "module") for how in ("hook", "late", "random", "numpy", "generator", "iterator")),
        *((how, "module") for how in ("print", "log", "library", "array", "queue")),
        *(("print", where) for where in ("step", "around")),
        *(("global", where) for where in ("step", "around")),
    ],
)
@as_eager
def test_a_checkpoint_repeats_its_effects_on_any_object(lib, how, where, reentrant):
    text, logger, meter = io.StringIO(), logging.Logger("layer"), collections.UserList()
    counts, waiting = np.zeros(2), queue.SimpleQueue()
    logger.addHandler(logging.StreamHandler(text))
    global CALLS
    CALLS, LOSSES[:], Tally.everywhere, calls = 0, [], 0, 0
    tally, given, numbers = Tally(), Tally(), itertools.count()
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def closure(x, *_):
        nonlocal calls
        calls += 1

    def of_class(*_):
        Tally.everywhere += 1

    effect = {
        "global": lambda *_: count_call(),
        "list": lambda x, _: LOSSES.append(x.detach().mean()),
        "closure": closure,
        "object": lambda x, _: tally.add(x),
        "argument": lambda x, other: other.add(x),
        "class": of_class,
        "late": lambda *_: number > 2 and count_call(),
        "random": lambda *_: random.random(),
        "numpy": lambda *_: rng.normal(),
        "generator": lambda *_: randn(2, generator=generator),
        "iterator": lambda *_: next(numbers),
        "print": lambda *_: print("layer"),
        "log": lambda *_: logger.warning("layer"),
        "library": lambda x, _: meter.append(len(x)),
        "array": lambda *_: np.add(counts, 1, out=counts),
        "queue": lambda *_: waiting.put(1),
    }.get(how, lambda *_: None)

    class Block(nn.Linear):
        def forward(self, x, other):
            effect(x, other)
            return super().forward(x).tanh()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Linear(6, 6), Block(6, 6)

        def forward(self, x):
            return checkpoint(self.block, self.first(x), given, use_reentrant=reentrant)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    optimizer = sgd(model := Model())
    if how == "hook":
        model.block.register_forward_pre_hook(closure)
    if where == "step":
        step = lib.compile(step)
    else:
        lib.compile(model.block if where == "around" else model)
    with contextlib.redirect_stdout(text):
        for number in range(6):  # noqa: B007
            step(randn(5, 6))
    outputs = text.getvalue(), len(meter), counts.tolist(), waiting.qsize()
    draws = random.random(), rng.normal(), randn(2, generator=generator), next(numbers)
    return model, CALLS, list(LOSSES), calls, tally.sizes, given.sizes, Tally.everywhere, draws, outputs


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_fills_a_cache_is_compiled(reentrant):
    class Cached(nn.Linear):
        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

        def block(self, x):
            self.rows, self.last = len(x), super().forward(x).tanh()
            return self.last

    model = anfora.torch.compile(copy.deepcopy(eager := Cached(6, 6)), strict=True)
    for rows in (5, 5, 7):
        x = randn(rows, 6, requires_grad=True)
        for each in (model, eager):
            each(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, eager.weight.grad)


def test_a_checkpoint_that_writes_only_what_it_has_made_is_compiled():
    def block(x):
        if not len(x):
            from . import never_imported  # noqa: F401
        y = norm(x) * 2
        return y.add_(y.sum().item()).relu_()

    norm, x = nn.BatchNorm1d(6).eval(), randn(5, 6, requires_grad=True)
    compiled = anfora.torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), strict=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, block)))


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
def test_a_checkpoint_that_has_printed_once_is_compiled_afterwards(capsys):
    print_once = functools.cache(lambda text: print(text) or len(text))

    @anfora.torch.compile
    def step():
        y = checkpoint(lambda x: x.sin() * print_once("old"), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0]

    x = randn(3, requires_grad=True)
    for _ in range(9):
        torch.testing.assert_close(step(), 3 * x.detach().cos())
    assert is_skipped(step)
    assert capsys.readouterr().out == "old\n"


def test_a_checkpoint_that_warns_is_compiled():
    def block(x):
        warnings.warn("old", UserWarning, stacklevel=1)
        return x.sin()

    compiled = anfora.torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), strict=True)
    with pytest.warns(UserWarning, match="old"):
        compiled(randn(3, requires_grad=True))


def test_a_debugger_sees_the_lines_of_a_checkpoint():
    def block(x):
        return x.sin()

    def tracer(frame, *_):
        calls.append(frame.f_code)

    x, calls = randn(3, requires_grad=True), []
    compiled = anfora.torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), strict=True)
    sys.settrace(tracer)
    try:
        compiled(x).sum().backward()
    finally:
        sys.settrace(None)
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert calls.count(block.__code__) == 2


def test_a_composable_checkpoint_that_writes_is_refused():
    model = nn.Sequential(composable.checkpoint(Stateful("batch norm")))
    with pytest.raises(anfora.Error, match=r"must be a call of `torch\.utils\.checkpoint`"):
        anfora.torch.compile(model)(randn(5, 6))
