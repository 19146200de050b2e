"""What Python does in a call happens as in eager code: its draws, its effects and its errors."""

import collections
import copy
import dataclasses
import functools
import gc
import itertools
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_loops import STEPS, as_eager, batches, classify, compare, is_skipped, net, sgd

import anfora.torch


def first_of(values):
    for value in values:
        return value


SOURCES = {
    "count": lambda: functools.partial(next, itertools.count(1)),
    "generator": lambda: (1 / at for at in range(1, 99)).__next__,
    "iterator in a loop": lambda: functools.partial(first_of, iter(range(1, 99))),
    "list": lambda: [at / 9 for at in range(99)].pop,
    "random": lambda: random.random,
    "own random": lambda: random.Random(1).random,
    "numpy": lambda: lambda: np.random.rand(),
    "numpy generator": lambda: np.random.default_rng(1).random,
    "numpy array": lambda: lambda: torch.from_numpy(np.random.rand(1)).float()[0],
    "torch": lambda: lambda: torch.rand(()),
    "torch item": lambda: lambda: torch.randint(1, 5, ()).item(),
    "torch generator": lambda: lambda own=torch.Generator().manual_seed(1): torch.rand((), generator=own),  # noqa: B008
    "seeded inside": lambda: lambda: torch.rand((), generator=torch.Generator().manual_seed(1)),
    "seed inside": lambda: lambda: [torch.manual_seed(3), torch.randn(())][1],
}


@pytest.mark.parametrize("source", SOURCES)
@as_eager
def test_a_source_of_new_values(lib, source):
    model, read = net(), SOURCES[source]()
    step = lib.train_step(model, sgd(model), lambda m, x, y: classify(m, x, y) * read() / 9, strict=True)
    losses = [step(*batch) for batch in batches(count=8)]
    assert getattr(step, "captures", 0) <= 2
    return losses, model, torch.rand(1)


def test_a_clock_is_read_at_each_call():
    now = anfora.torch.compile(lambda x: (x + 1, time.perf_counter()))
    assert len({now(torch.ones(1))[1] for _ in range(6)}) == 6


def test_printing_happens_at_each_call(capsys):
    step = anfora.torch.compile(lambda x: print("sum", x.sum(), f"{x.mean():.1f}"))
    for _ in range(5):
        step(torch.ones(2))
    assert capsys.readouterr().out == "sum tensor(2.) 1.0\n" * 5


@as_eager
def test_python_is_skipped_where_nothing_changes(lib):
    model = nn.Sequential(net(8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)
    step, seen = (
        lib.train_step(
            model, optimizer, lambda m, x, y: classify(m, x + torch.randn_like(x), y), max_grad_norm=0.2
        ),
        [],
    )
    for batch in batches():
        seen.append((step(*batch), step.grad_norm))
        schedule.step()
    assert is_skipped(step)
    return seen, model, optimizer


@as_eager
def test_a_whole_step_is_skipped_and_leaves_its_gradients(lib):
    model = net()
    optimizer = sgd(model)

    @lib.compile
    def step(x, y):
        loss = classify(model, x, y)
        loss.backward()
        return {"loss": loss, "rows": len(x), "input": x}

    seen = []
    for at, batch in enumerate(batches()):
        result = step(*batch)
        assert result["input"] is batch[0] and result["loss"].requires_grad
        seen.append((result, model[0].weight.grad.clone()))
        if at % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    assert is_skipped(step)
    return seen, model


@as_eager
def test_effects_happen(lib):
    model, log, counts = net(), collections.deque(maxlen=3), collections.Counter()
    table = functools.cache(lambda rows: torch.arange(rows).cos())

    def loss(m, batch):
        x, y = batch.pop("x"), batch.pop("y")
        counts["calls"] += 1
        m.state = m(x).detach() + 0.5 * getattr(m, "state", 0)
        log.append({"mean": m.state.mean()})
        batch["done"] = True
        return classify(m, x * table(len(x))[:, None], y) + (m(x) * m.state).mean()

    step, data = (
        lib.train_step(model, sgd(model), loss, strict=True),
        [{"x": x, "y": y} for x, y in batches()],
    )
    return [step(batch) for batch in data], data, list(log), dict(counts), model.state, table(8), model


@pytest.mark.parametrize("effect", ["pop", "attribute", "flag", "same result"])
@as_eager
def test_an_effect_that_is_the_only_one(lib, effect):
    model, kept = net(), []

    def function(batch):
        x = batch["x"]
        match effect:
            case "pop":
                del batch["x"]
            case "attribute":
                x.is_seen = True
            case "flag":
                model[0].bias.requires_grad_(False)
        return model(x), kept

    function, seen = lib.compile(function), []
    for x, _ in batches(count=7):
        model.requires_grad_(True)
        y, same = function(batch := {"x": x})
        seen.append((y, len(batch), hasattr(x, "is_seen"), model[0].bias.requires_grad, same is kept))
    return seen


def test_no_stand_in_outlives_a_call_that_fails():
    model = net()

    def loss(m, x, y):
        m.hidden = m(x)
        m.loss = F.cross_entropy(m.hidden, y)
        return m.loss if len(x) > 1 else 1 / 0

    step = anfora.torch.train_step(model, sgd(model), loss)
    for x, y, error in [
        (torch.randn(1, 6), [0], ZeroDivisionError),
        (torch.randn(2, 6), [0, 7], anfora.Error),
    ]:
        with pytest.raises(error):
            step(x, torch.tensor(y))
        assert type(model.hidden) is type(model.loss) is torch.Tensor
        torch.testing.assert_close(model.hidden, model(x).detach())


@as_eager
def test_a_function_that_raises_has_done_what_came_before(lib):
    total = torch.zeros(2)

    @lib.compile
    def add(x):
        total.add_(x)
        return total @ torch.ones(3)

    for _ in range(3):
        with pytest.raises(RuntimeError, match="size"):
            add(torch.ones(2))
    return total


NUMBERS = {
    "float": lambda x, n: x * (n / 7),
    "integer": lambda x, n: x + n,
    "power": lambda x, n: x.abs() ** (1 + n / 9),
    "clamp": lambda x, n: x.clamp(-1, n / 9),
    "index": lambda x, n: x[n % 12],
    "window": lambda x, n: x[n % 8 : n % 8 + 4],
    "slope": lambda x, n: F.leaky_relu(x, n / 20),
    "softplus": lambda x, n: F.softplus(x, beta=n / 5),
    "smoothing": lambda x, n: F.cross_entropy(x, torch.arange(12) % 3, label_smoothing=n / 30),
    "focal": lambda x, n: F.huber_loss(x, x.flip(0), delta=n / 9),
    "new tensor": lambda x, n: x * torch.tensor([n, 1.0, 2.0]),
    "fill": lambda x, n: x + torch.full((3,), n / 3),
    "lerp": lambda x, n: x.lerp(x.flip(0), n / 20),
    "attention": lambda x, n: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=n / 9),
    "eps": lambda x, n: F.layer_norm(x, (3,), eps=n / 9),
}


@pytest.mark.parametrize("name", NUMBERS)
@as_eager
def test_a_number_that_keeps_changing_compiles_twice(lib, name):
    model = nn.ParameterList([torch.randn(12, 3)])
    step = lib.train_step(model, sgd(model), lambda m, n: NUMBERS[name](m[0], n).sin().mean(), strict=True)
    losses = [step(n) for n in range(1, 12)]
    assert getattr(step, "captures", 0) <= 2
    return losses, model


@as_eager
def test_names_in_a_batch_compile_nothing(lib):
    model = net()
    step = lib.train_step(model, sgd(model), lambda m, batch: classify(m, *batch["data"]))
    losses = [
        step({"data": data, "files": [f"{at}-{row}.png" for row in range(at)]})
        for at, data in enumerate(batches())
    ]
    assert getattr(step, "captures", 1) == 1
    return losses


@as_eager
def test_a_method_may_be_decorated(lib):
    @dataclasses.dataclass
    class Learner:
        model: nn.Module
        weight: float = 1.0

        @lib.compile
        def step(self, x, y):
            """Takes a step."""
            self.model.zero_grad()
            (self.weight * classify(self.model, x, y)).backward()
            with torch.no_grad():
                for p in self.model.parameters():
                    p -= 0.1 * p.grad

    learners = Learner(net()), Learner(net(), 0.5)
    for at, batch in enumerate(batches()):
        learners[at // 7 % 2].step(*batch)
    return [learner.model for learner in learners], Learner.step.__doc__


@as_eager
def test_memory_that_numpy_shares(lib):
    array, model = np.zeros((2, 6), np.float32), net()
    shared = torch.from_numpy(array)

    @lib.compile
    def function(x):
        array[:] = x[:2].numpy()
        first = model(shared)
        array[:] += 1
        second = model(torch.from_numpy(array)) + model(shared)
        shared.mul_(2)
        return first, second, float(array.sum())

    return [function(x) for x, _ in batches(count=4)]


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@pytest.mark.parametrize("how", ["viewed", "made of it", "viewed later", "viewed inside"])
@as_eager
def test_a_parameter_that_numpy_shares(lib, how):
    model, views = net(), []
    if how == "made of it":
        views.append(np.ones((3,), np.float32))
        model[-1].bias = nn.Parameter(torch.from_numpy(views[0]))
    optimizer, seen = sgd(model), []

    def clip(view):
        seen.append(view.tolist())
        view[:] = view.clip(-0.01, 0.01)

    @lib.compile
    def step(x, y, at):
        own = [model[-1].bias.detach().numpy()] if how == "viewed inside" else views
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if at >= 4:
            clip(own[0])
        return model(x).detach()

    results = []
    for at, batch in enumerate(batches(count=7)):
        if at == {"viewed": 0, "viewed later": 4}.get(how):
            views.append(model[-1].bias.detach().numpy())
        results.append(step(*batch, at))
    return results, torch.tensor(seen), model


def test_a_parameter_from_numpy_compiles_if_the_step_cannot_reach_the_array():
    class Table(nn.Module):
        def __init__(self, array):
            super().__init__()
            self.array, self.rows = array, nn.Parameter(torch.from_numpy(array))

        def forward(self, x):
            return (self.rows * x).sum()

    model = Table(np.ones(3, np.float32))
    step = anfora.torch.train_step(model, torch.optim.SGD(model.parameters(), 0.25), strict=True)
    assert [step(torch.ones(3)).item() for _ in range(4)] == [3, 2.25, 1.5, 0.75]


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@as_eager
def test_another_storage_on_the_same_memory_has_the_latest_values(lib):
    counts = torch.zeros(4)
    alias = torch.from_dlpack(counts[2:])
    step = lib.compile(lambda x: (counts.add_(x), alias.tolist(), counts.add_(x), alias[0].item())[1::2])
    return [step(torch.ones(4)) for _ in range(4)]


@as_eager
def test_other_threads_may_take_part(lib):
    model = net()
    with ThreadPoolExecutor(1) as pool:
        step = lib.train_step(
            model, sgd(model), lambda m, x, y: F.cross_entropy(pool.submit(m[2], m[:2](x)).result(), y)
        )
        return [step(*batch) for batch in batches(count=4)], model


@as_eager
def test_a_whole_epoch_with_its_loader(lib):
    model = net()
    optimizer = sgd(model)
    loader = torch.utils.data.DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=1)

    @lib.compile
    def epoch():
        for x, y in loader:
            optimizer.zero_grad()
            classify(model, x, y).backward()
            optimizer.step()

    epoch(), epoch()
    return model


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, at):
        return torch.randn(6) + at / 32, at % 3


@as_eager
def test_a_handler_catches_what_eager_pytorch_raises(lib):
    @lib.compile
    def factor(x):
        try:
            torch.distributions.Normal(0.0, x[0, 0] + 0.5, validate_args=True)
            return torch.linalg.cholesky(x)
        except (RuntimeError, ValueError) as error:
            return type(error).__name__

    return [factor(torch.eye(2) * scale) for scale in (1, 2, 3, 4, -0.1, -1, 5)]


@as_eager
def test_a_rate_that_is_changed_for_the_step_alone(lib):
    model = net()
    optimizer = sgd(model)

    @lib.compile
    def step(x, y):
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.param_groups[0]["lr"] *= 2
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2

    for batch in batches(count=6):
        step(*batch)
    return model


def test_explain_says_why_python_runs():
    model = anfora.torch.compile(nn.Sequential(nn.Identity()))
    model.calls = 0
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    for _ in range(3):
        model(torch.ones(1))
    assert "Python runs at every call, as it changes `calls`" in anfora.torch.explain(model, torch.ones(1))
    assert model.calls == 3


def test_branches_that_multiply_stop_compiling():
    layers, results = nn.ModuleList(nn.Linear(2, 2) for _ in range(12)), []

    def loss(m, x):
        return (
            functools.reduce(
                lambda x, layer: x + layer(x).tanh() if random.random() < 0.5 else x, m[1:], m[0](x)
            )
            .square()
            .mean()
        )

    def run(lib):
        model = copy.deepcopy(layers)
        results.append(step := lib.train_step(model, torch.optim.SGD(model.parameters(), 0.01), loss))
        return [step(torch.ones(2)) for _ in range(80)], model

    compare(run)
    assert results[0].captures < 20


def test_what_has_been_replaced_is_freed():
    model, optimizers, references = net(), [], []

    @anfora.torch.compile
    def step(x, y):
        optimizers[0].zero_grad()
        references.append(weakref.ref(loss := nn.CrossEntropyLoss()))
        loss(model(x), y).backward()
        optimizers[0].step()

    for _ in range(3):
        earlier = len(references)
        for at, (x, y) in enumerate(batches(count=40)):
            if at % 4 == 0:
                optimizers[:] = [torch.optim.Adam(model.parameters())]
                references.append(weakref.ref(optimizers[0]))
            references.append(weakref.ref(x))
            step(x, y)
        gc.collect()
        # Only the last few calls have left anything, however many there have been.
        alive = [at for at, reference in enumerate(references) if reference() is not None]
        assert min(alive) >= len(references) - 18 > earlier


def test_a_compiled_module_is_freed():
    model = anfora.torch.compile(net())
    for x, _ in batches(count=4):
        model(x).sum().backward()
    reference = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert reference() is None


@as_eager
def test_a_large_result_that_is_held_by_its_storage_alone(lib):
    step = lib.compile(lambda x: x * 2)
    storages = [step(torch.full((1 << 16,), float(at))).untyped_storage() for at in range(8)]
    return [torch.empty(0).set_(storage)[:2] for storage in storages]
