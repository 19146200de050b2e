"""Runs a piece of a training script twice from the same seeds, in eager PyTorch and compiled."""

import functools
import inspect
import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anfora.torch

# Enough for Python to be skipped, where it can be, and for a change to come after that.
STEPS = 20


class Eager:
    """What the entry points mean."""

    @staticmethod
    def compile(function, strict=False):
        return function

    @staticmethod
    def eval_step(model, fn=None, strict=False):
        return torch.no_grad()(functools.partial(fn, model) if fn else model.__call__)

    @staticmethod
    def train_step(model, optimizer, loss_fn, max_grad_norm=None, accumulate=1, strict=False):
        def step(*args, **kwargs):
            if step.calls % accumulate == 0:
                optimizer.zero_grad()
            loss = loss_fn(model, *args, **kwargs)
            (loss / accumulate).backward()
            step.calls += 1
            if step.calls % accumulate == 0:
                if max_grad_norm:
                    parameters = [p for group in optimizer.param_groups for p in group["params"]]
                    step.grad_norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        step.calls, step.grad_norm = 0, None
        return step


def plain(value):
    if isinstance(value, nn.Module):
        return plain(dict(value.state_dict()))
    if isinstance(value, torch.optim.Optimizer):
        return plain(value.state_dict()["state"])
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return list(value.encode())
    if isinstance(value, Tensor):
        assert type(value) in (Tensor, nn.Parameter)
        return value.detach().to_dense()
    return value


def compare(case):
    results = []
    for lib in (anfora.torch, Eager):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", anfora.torch.PerformanceWarning)
            results.append(plain(case(lib)))
    assert results[1] is not None
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, equal_nan=True)


def as_eager(case):
    """Makes a test of a function that takes the library first, and gives what must agree."""

    def test(**parameters):
        compare(functools.partial(case, **parameters))

    signature = inspect.signature(case)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    test.__name__, test.__doc__ = case.__name__, case.__doc__
    return test


def is_skipped(step):
    """Whether most calls have run no Python. So a test knows that it has tried the guards."""
    assert not hasattr(step, "_skipper") or step._skipper.skips >= step._cache.calls / 3, step._skipper.reason
    return True


def net(outputs=3):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def batches(rows=8, count=STEPS):
    return [(torch.randn(rows, 6), torch.randint(3, (rows,))) for _ in range(count)]


def classify(model, x, y):
    return F.cross_entropy(model(x), y)
