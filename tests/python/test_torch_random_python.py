"""Random Python programs whose state changes, against eager PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch_loops import as_eager

STATEMENTS = [
    "x = x * {read}",
    "x = x + m[0](x).tanh() * {read}",
    "x = m[1](x) if {read} > 1 else x.sin()",
    "x = x + s.tensor",
    "x = x[:, torch.randperm(4)]",
    "x = x + torch.randn_like(x) * {read}",
    "x = x * random.uniform(0.5, 1)",
    "x = x * float(np.random.uniform(0.5, 1))",
    "x = x / (1 + x.abs().max().item())",
    "x = x * 2 if x.sum() > 0 else x",
    "x = x.clone(); x[:, int({read})] = 0",
    "x = m.norm(x)",
    "for _ in range(int({read} * 2)): x = x.tanh()",
    "{place} = {read} * 0.9 + 0.1",
    "{place} = 0.5",
    "s.tensor = s.tensor * 0.5 + x.detach().mean(0)",
    "s.tensor.mul_(0.5).add_(x.detach()[0])",
    "s.log.append(x.detach().sum())",
    "m.last = x",
    "with torch.no_grad(): m[0].bias.clamp_(-0.2, {read})",
    "x = x + torch.linalg.svdvals(m[1].weight)",
    "x.requires_grad and x.register_hook(lambda g: g * 0.5)",
]
PLACES = ["G", "s.a", "s.items[0]", "s.table['key']", "type(s).shared", "m.rate", "s.inner.b"]
CHANGES = [
    "{place} = {value}",
    "{place} = {value}",
    "s.tensor = torch.full((4,), {value})",
    "s.tensor.fill_({value})",
    "m.train(not m.training)",
    "m[0].weight.requires_grad_({value} > 1)",
    "optimizer.param_groups[0]['lr'] = {value} / 50",
    "m[1].weight.data = m[1].weight.data * 0.9",
    "m[0].register_forward_hook(lambda layer, x, y: y * {value})",
    "m[1].bias.register_hook(lambda g: g * {value})",
    "rows = int({value} * 3) + 2",
]
OPTIMIZERS = ["SGD(own, 0.02, 0.5)", "Adam(own, eps=0.01)", "Adamax(own, eps=0.01)"]
PROGRAM = """
class State:
    shared = 1.0
G, rows, s, seen = 1.0, 5, State(), []
s.a, s.items, s.table, s.inner, s.tensor, s.log = 1.0, [1.0], dict(key=1.0), State(), torch.zeros(4), []
m = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
m.rate = s.inner.b = 1.0
m.norm = nn.BatchNorm1d(4)
own = m.parameters()
optimizer = torch.optim.{optimizer}
def loss(m, x):
    global G
    {body}
    return (m[1](x) - 1).square().mean()
def whole(x):
    optimizer.zero_grad()
    value = loss(m, x)
    value.backward()
    optimizer.step()
    return value
def around(x, forward=lib.compile(loss)):
    optimizer.zero_grad()
    value = forward(m, x)
    value.backward()
    optimizer.step()
    return value
step = {step}
for change in {changes}:
    exec(change)
    seen.append(step(torch.randn(rows, 4)))
seen += [m, optimizer, s.tensor, s.log, getattr(m, "last", 0), [p.grad for p in m.parameters()], {places}]
"""


def random_program(seed):
    choose = random.Random(seed)

    def filled(text):
        return text.format(
            read=choose.choice(PLACES), place=choose.choice(PLACES), value=choose.choice([0.5, 0.8, 1.2, 1.6])
        )

    # Half of the programs have no effects and no draws by Python, so that their Python can be skipped.
    statements = (
        STATEMENTS if seed % 2 else [STATEMENTS[at] for at in (0, 1, 2, 3, 4, 5, 9, 10, 11, 12, 14, 16, 19)]
    )
    return PROGRAM.format(
        body="\n    ".join(filled(choose.choice(statements)) for _ in range(choose.randint(2, 6))),
        optimizer=choose.choice(OPTIMIZERS),
        step=choose.choice(["lib.train_step(m, optimizer, loss)", "lib.compile(whole)", "around"]),
        changes=[
            filled(choose.choice(CHANGES)) if at > 3 and choose.random() < 0.4 else "" for at in range(16)
        ],
        places=", ".join(PLACES),
    )


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 400))]
)
@as_eager
def test_random_programs(lib, seed):
    print(program := random_program(seed))
    exec(program, scope := {"lib": lib, "torch": torch, "nn": nn, "np": np, "random": random})
    return scope["seen"]
