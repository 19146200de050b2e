"""Python's state is honoured however the code reaches it, also once the Python is being skipped."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_loops import STEPS, as_eager, batches, classify, compare, is_skipped, net, sgd

import anfora.torch

FACTOR = 1.0


def in_a_global():
    def write(value):
        global FACTOR
        FACTOR = value

    return lambda: FACTOR, write


def in_a_closure():
    factor = 1.0

    def write(value):
        nonlocal factor
        factor = value

    return lambda: factor, write


def holder(**attributes):
    return type("Holder", (), attributes)()


def in_an_attribute(read, make=holder):
    def way():
        owner = make()
        return lambda: read(owner), functools.partial(setattr, owner, "factor")

    return way


def in_a_class():
    kind = type("Child", (base := type("Base", (), {}),), {})
    owner = kind()
    return lambda: owner.factor, functools.partial(setattr, base, "factor")


def shadowed_later():
    owner = holder(factor=1.0)
    return lambda: owner.factor, lambda value: value == 1.0 or setattr(owner, "factor", value)


def by_another_class():
    owner = holder()
    return lambda: owner.factor, lambda value: setattr(
        owner, "__class__", type("Other", (), {"factor": value})
    )


def in_an_item(container, key):
    def way():
        own = copy.deepcopy(container)
        return lambda: float(own[key]), functools.partial(operator.setitem, own, key)

    return way


def in_a_length():
    items = set()
    return lambda: len(items), items.add


def in_an_order():
    items = collections.OrderedDict(a=1.0, b=0.3)
    return lambda: next(
        iter(items.values())
    ), lambda value: value == 1.0 or items.move_to_end(next(iter(items)))


def in_a_default(name):
    def way():
        def read(factor=1.0, *, other=1.0):
            return factor * other

        return read, lambda value: setattr(
            read, name, (value,) if name == "__defaults__" else {"other": value}
        )

    return way


def in_a_module(read):
    def way():
        module = sys.modules["some_settings"] = types.ModuleType("some_settings")
        return lambda: read(module), functools.partial(setattr, module, "factor")

    return way


def imported(_):
    from some_settings import factor

    return factor


def imported_whole(_):
    import some_settings

    return some_settings.factor


def imported_beside_a_local(_):
    """Python 3.13 loads both variables in one instruction, and the attribute is of the second."""
    import some_settings

    zero = 0.0
    module, offset = [some_settings, zero.real]
    return module.factor + offset


def unpacked_in_the_same_line(owner):
    """Python 3.13 stores both variables in one instruction."""
    pair, one, other = (owner, None), None, None
    one, other = pair; return sum(one.__dict__.values(), other or 0)  # fmt: skip # noqa: E702


def in_a_context_variable():
    variable = contextvars.ContextVar("factor")
    return variable.get, variable.set


def in_the_environment():
    return lambda: float(os.environ["SOME_FACTOR"]), lambda value: os.environ.update(SOME_FACTOR=str(value))


def behind_a_cache():
    box = [1.0]
    read = functools.lru_cache(lambda: box[0])
    return read, lambda value: (box.__setitem__(0, value), read.cache_clear())


def in_a_cached_object():
    box = functools.lru_cache(lambda: [1.0])
    return lambda: box()[0], lambda value: box().__setitem__(0, value)


def behind_a_weak_reference():
    owner = holder()
    reference = weakref.ref(owner)
    return lambda: reference().factor, functools.partial(setattr, owner, "factor")


def in_a_replaced_method():
    owner = holder()
    return lambda: owner(), lambda value: setattr(type(owner), "__call__", lambda _: value)


def in_a_partial():
    read = functools.partial(lambda factor: factor, factor=1.0)
    return read, lambda value: read.keywords.update(factor=value)


def in_a_flag_of_a_tensor():
    tensor = torch.ones(1)
    return lambda: 1.0 + tensor.requires_grad, lambda value: tensor.requires_grad_(value < 1)


def in_the_size_of_a_tensor():
    tensor = torch.ones(1)
    return lambda: len(tensor), lambda value: setattr(tensor, "data", torch.ones(int(3 * value)))


def in_a_setting_of_pytorch():
    return lambda: 1.0 + torch.backends.cudnn.benchmark, lambda value: torch._C._set_cudnn_benchmark(
        value == 0.5
    )


class Slotted:
    __slots__ = ("factor",)


class Mapped:
    def __getattribute__(self, name):
        return super().__getattribute__({"alias": "factor"}.get(name, name))


WAYS = {
    "global": in_a_global,
    "closure": in_a_closure,
    "attribute": in_an_attribute(lambda owner: owner.factor),
    "getattr": in_an_attribute(lambda owner: getattr(owner, "".join(["fac", "tor"]))),
    "vars": in_an_attribute(lambda owner: sum(vars(owner).values())),
    "dictionary": in_an_attribute(lambda owner: sum(owner.__dict__.values())),
    "dictionary of a part": in_an_attribute(lambda owner: sum((owner,)[0].__dict__.values())),
    "dictionary of a new local": in_an_attribute(unpacked_in_the_same_line),
    "attrgetter": in_an_attribute(operator.attrgetter("factor")),
    "format": in_an_attribute(lambda owner: float("{0.factor}".format(owner))),  # noqa: UP030, UP032
    "copy": in_an_attribute(lambda owner: sum(vars(copy.copy(owner)).values())),
    "repr": in_an_attribute(lambda owner: len(repr(owner)) / 20, types.SimpleNamespace),
    "equality": in_an_attribute(
        lambda owner: 1 + (owner == types.SimpleNamespace(factor=0.5)), types.SimpleNamespace
    ),
    "property": in_an_attribute(
        lambda owner: owner.twice, lambda: holder(twice=property(lambda self: 2 * self.factor))
    ),
    "slot": in_an_attribute(lambda owner: owner.factor, Slotted),
    "alias": in_an_attribute(lambda owner: owner.alias, Mapped),
    "thread-local": in_an_attribute(lambda owner: owner.factor, threading.local),
    "attribute of a tensor": in_an_attribute(lambda owner: owner.factor, lambda: torch.ones(1)),
    "attribute of a function": in_an_attribute(lambda owner: owner.factor, lambda: lambda: None),
    "attribute of a member": in_an_attribute(lambda owner: owner.factor, lambda: enum.Enum("Kind", "A").A),
    "class": in_a_class,
    "shadow": shadowed_later,
    "other class": by_another_class,
    "list": in_an_item([0.0, 1.0], 1),
    "dict": in_an_item({}, 3),
    "deque": in_an_item(collections.deque([1.0]), 0),
    "array": in_an_item(np.ones(2), 1),
    "tensor": in_an_item(torch.ones(2), 1),
    "set": in_a_length,
    "order": in_an_order,
    "default": in_a_default("__defaults__"),
    "keyword default": in_a_default("__kwdefaults__"),
    "module": in_a_module(lambda module: module.factor),
    "import": in_a_module(imported),
    "import of the module": in_a_module(imported_whole),
    "import beside a local": in_a_module(imported_beside_a_local),
    "sys.modules": in_a_module(lambda _: sys.modules["some_settings"].factor),
    "context variable": in_a_context_variable,
    "environment": in_the_environment,
    "cache": behind_a_cache,
    "cached object": in_a_cached_object,
    "weak reference": behind_a_weak_reference,
    "method": in_a_replaced_method,
    "partial": in_a_partial,
    "flag": in_a_flag_of_a_tensor,
    "size": in_the_size_of_a_tensor,
    "setting": in_a_setting_of_pytorch,
}


@pytest.mark.parametrize("way", WAYS)
@as_eager
def test_state_that_changes_now_and_then(lib, way):
    model, (read, write) = net(), WAYS[way]()
    step, losses = lib.train_step(model, sgd(model), lambda m, x, y: classify(m, x, y) * read()), []
    for at, batch in enumerate(batches(count=15)):
        if at % 5 == 0:
            write([1.0, 0.5, 0.75][at // 5])
        losses.append(step(*batch))
    return losses, model


def first_of(values):
    for value in values:
        return value


class Scaled(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.net, self.read = nn.Sequential(net(8), nn.BatchNorm1d(8), nn.Linear(8, 3, False)), read

    def forward(self, x, mask):
        return {"logits": self.net(x if mask.all() else -x) * self.read(), "mask": mask}


@pytest.mark.parametrize("way", WAYS)
@as_eager
def test_a_model_inside_a_call_whose_python_runs(lib, way):
    read, write = WAYS[way]()
    model, seen = Scaled(read), []
    optimizer = sgd(model)

    @lib.compile
    def step(x, y, mask):
        optimizer.zero_grad()
        first, second = model(x, mask), model(x.flip(0), mask=mask)
        seen.append(loss := F.cross_entropy(first["logits"] + second["logits"] / 2, y))
        loss.backward()
        optimizer.step()

    for at, batch in enumerate(batches(count=30)):
        if at in (0, 18, 26):
            write({0: 1.0, 18: 0.5, 26: 0.75}[at])
        step(*batch, torch.tensor([True, at != 14]))
        if at == 13 and way == "attribute" and lib is anfora.torch:
            assert [site.stretch.uses > 0 for site in sites_of(step._cache.root)] == [True, True]
    return seen, model


def test_a_model_that_is_skipped_inside_a_call_draws_new_masks():
    model, kept = nn.Sequential(nn.Dropout()), []
    step = anfora.torch.compile(lambda x: kept.append((torch.get_rng_state(), model(x))))
    for _ in range(20):
        step(torch.ones(99))
    assert any(site.stretch.uses for site in sites_of(step._cache.root))
    for state, y in kept[-3:]:
        torch.set_rng_state(state)
        assert torch.equal(anfora.torch.compile(F.dropout)(torch.ones(99)), y)
    assert not torch.equal(kept[-1][1], kept[-2][1])


def sites_of(call):
    return call.memo.get("sites", []) + [
        site for later in call.following.values() for site in sites_of(later)
    ]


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
