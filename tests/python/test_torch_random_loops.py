"""Random training scripts against eager PyTorch. Each action comes in a run, so that Python gets skipped.

ANFORA_SEEDS=300 pytest tests/python/test_torch_random_loops.py
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_loops import Eager

import anfora.torch

ACTIONS = [
    *["train"] * 4, "evaluate", "infer", "train in eval mode", "forget", "accumulate", "call twice", "resize",
    "freeze", "load", "read", "take a gradient", "retain", "use no labels", "clip", "checkpoint",
]  # fmt: skip


class Model(nn.Module):
    def __init__(self, chance):
        super().__init__()
        words, norm = (
            chance.choice([11, 11, 9000]),
            chance.choice([nn.BatchNorm1d, nn.LayerNorm, nn.LayerNorm]),
        )
        self.words, self.head = nn.Embedding(words, 8, padding_idx=0), nn.Linear(8, words)
        self.block = nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh())
        if chance.random() < 0.4:
            self.head.weight = self.words.weight
        self.reentrant, self.masks = chance.choice([None, None, True, False]), chance.random() < 0.2
        self.results = chance.randint(1, 3)

    def forward(self, ids, labels=None):
        h = self.words(ids).flatten(0, 1)
        is_plain = self.reentrant is None or not self.training
        h = self.block(h) if is_plain else checkpoint(self.block, h, use_reentrant=self.reentrant)
        if labels is None:
            return (self.head(h).square().mean(),)
        labels = labels.flatten()
        if self.masks:
            h, labels = h[labels % 3 > 0], labels[labels % 3 > 0]
        logits = self.head(h)
        return (F.cross_entropy(logits, labels), logits, h)[: self.results]


def act(model, optimizer, action, ids):
    if action in ("evaluate", "infer"):
        with torch.no_grad() if action == "evaluate" else torch.inference_mode():
            return [model(ids, labels=ids)[0]]
    if action == "checkpoint" and not model.reentrant:
        loss, *others = checkpoint(model, ids, ids, use_reentrant=False)
    else:
        loss, *others = model(ids) if action == "use no labels" else model(ids, labels=ids)
    if action == "call twice":
        loss = loss + model(ids.flip(0), labels=ids)[0]
    if action == "forget":
        return [loss.detach()]
    if action == "take a gradient" and not model.reentrant:
        return torch.autograd.grad(loss, [model.head.bias])
    if action == "retain":
        loss.backward(retain_graph=True)
    loss.backward()
    seen = [nn.utils.clip_grad_norm_(model.parameters(), 0.1)] if action == "clip" else []
    if action != "accumulate":
        optimizer.step()
        optimizer.zero_grad()
    return [loss.detach(), *seen, *(y.detach().mean() for y in others if action == "read")]


def script(lib, seed):
    torch.manual_seed(seed)
    model = Model(chance := random.Random(seed))
    kind, settings = chance.choice([(torch.optim.SGD, {"momentum": 0.5}), (torch.optim.AdamW, {"eps": 0.01})])
    optimizer, first = kind(model.parameters(), 0.01, **settings), copy.deepcopy(model.state_dict())
    compiled = [*map(lib.compile, chance.choice([[model], [model], [model, optimizer], [act]]))]
    step, seen, length = act if compiled[0] is model else compiled[0], [], 10
    for action in chance.choices(ACTIONS, k=6):
        model.train(action not in ("evaluate", "infer", "train in eval mode"))
        if action == "resize":
            length = chance.randint(9, 14)
        if action == "freeze":
            model.block[0].weight.requires_grad ^= True
        if action == "load":
            model.load_state_dict(first)
        seen += [
            step(model, optimizer, action, torch.randint(11, (4, length)))
            for _ in range(chance.choice([1, 2, 6]))
        ]
    return seen, model.state_dict()


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("ANFORA_SEEDS", "20"))))
def test_a_random_script(seed):
    torch.testing.assert_close(script(anfora.torch, seed), script(Eager, seed), rtol=1e-3, atol=1e-4)
