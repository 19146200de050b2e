"""Trains a model twice, compiled and in eager PyTorch, and compares the two."""

import copy
import json
import re

import torch
from torch import nn

import anfora.torch


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def weighted(y):
    """A sum with uneven weights: a uniform upstream gradient hides many faults."""
    return (y.flatten() * torch.arange(y.numel()).cos()).sum()


def holding(buffers=(), **parts):
    """A module with these layers and parameters."""
    model = nn.Module()
    for name, part in parts.items():
        setattr(model, name, part if isinstance(part, nn.Module) else nn.Parameter(part))
    for name, buffer in dict(buffers).items():
        model.register_buffer(name, buffer)
    return model


def eager_step(model, optimizer, loss, *args, max_grad_norm=None, **kwargs):
    optimizer.zero_grad()
    value = loss(model, *args, **kwargs)
    value.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return value.detach()


def report_of(explanation):
    """The data that an explanation's page shows."""
    return json.loads(re.search(r'type="application/json">(.*)</script>', explanation.html())[1])


def in_double(x):
    return (torch.view_as_real(x) if x.is_complex() else x).double()


class Twins:
    def __init__(self, model, loss, optimizer=sgd, **options):
        self.eager, self.compiled = self.models = model, copy.deepcopy(model)
        self.optimizers = [optimizer(twin.parameters()) for twin in self.models]
        self.loss, self.max_grad_norm = loss, options.get("max_grad_norm")
        self.start = copy.deepcopy(model.state_dict())
        self.step = anfora.torch.train_step(self.compiled, self.optimizers[1], loss, **options)

    def train(self, *args, steps=1, **kwargs):
        for _ in range(steps):
            found = self.step(*args, **kwargs)
            expected = eager_step(
                self.eager, self.optimizers[0], self.loss, *args, max_grad_norm=self.max_grad_norm, **kwargs
            )
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        self.compare()
        return self

    def compare(self):
        """Compares the changes, not the weights: a small update is lost in a weight's own size."""
        found = self.compiled.state_dict()
        for name, weight in self.eager.state_dict().items():
            got, wanted = (in_double(w) - in_double(self.start[name]) for w in (found[name], weight))
            slack = 1e-6 * (wanted.numel() ** 0.5 + min(float(in_double(weight).norm()), 1e3))
            assert (got - wanted).norm() <= 5e-3 * wanted.norm() + slack, name
        assert all(parameter.grad is None for parameter in self.compiled.parameters())
        states = [optimizer.state_dict()["state"] for optimizer in reversed(self.optimizers)]
        # Older versions of SGD leave an entry with no buffer.
        states = [
            {at: s for at, s in state.items() if any(x is not None for x in s.values())} for state in states
        ]
        torch.testing.assert_close(*states, rtol=5e-3, atol=1e-4)
