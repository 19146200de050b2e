"""A compiled module in an eager loop, for a GPU and for its emulator."""

import copy

import pytest
import torch
from test_torch_modules import LanguageModel
from torch import nn

import anfora.torch
from anfora.torch._run.unread import Unread


def assert_same_gradients(model, eager):
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (model, eager)), rtol=1e-3, atol=1e-5
    )


def check_passes_apart(device):
    """Its weights and its hidden layer take a MiB each, from which size on they are not copied."""
    eager = nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 64)).to(device)
    model, addresses = anfora.torch.compile(copy.deepcopy(eager), strict=True), []
    for step in range(3):
        x, y = torch.randn(2, 64, 64, device=device)
        for each in (model, eager):
            each.zero_grad()
            # A weight may move, and to an address that is not aligned.
            moved = torch.empty(64 * 4096 + step, device=device)[step:].view(4096, 64)
            each[0].weight.data = moved.copy_(each[0].weight.detach() * 0.9)
            (each(x) * each(y)).mean().backward()
        assert_same_gradients(model, eager)
        slabs = model._compiled_call_impl._cache.slabs._slabs
        addresses.append([slab.memory.data_ptr() for slab in slabs])
    assert len(addresses[0]) == 2 and addresses == addresses[:1] * 3


def check_own_loss(device):
    eager = LanguageModel(4096).to(device)
    model = anfora.torch.compile(copy.deepcopy(eager), strict=True)
    for _ in range(3):
        ids = torch.randint(4096, (4, 20), device=device)
        results = [each(ids) for each in (model, eager)]
        for loss, _ in results:
            (loss / 4).backward()
        assert type(results[0][1]) is Unread and results[0][1].device == ids.device
        assert_same_gradients(model, eager)
    loss, _ = model(ids)
    model.words.weight.data[-1, -1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    torch.testing.assert_close(*results)
