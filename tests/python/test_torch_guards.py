"""Python's state is honoured however the code reaches it, also once the Python is being skipped."""

import collections
import contextlib
import contextvars
import copy
import enum
import functools
import importlib
import itertools
import operator
import os
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch_loops import as_eager, batches, classify, is_skipped, net, sgd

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


def in_a_key():
    registry = {(kind := type("Kind", (), {})): None}
    return lambda: next(iter(registry)).factor, lambda value: setattr(kind, "factor", value)


def in_a_pattern(owner):
    match owner:
        case Positional(value):
            return value


def inside(call):
    """`call` has PyTorch call a function, which has the factor in its closure."""

    def way():
        read, write = in_a_closure()
        return lambda: call(lambda x: x * read(), torch.ones((), requires_grad=True)), write

    return way


def through_a_hook(scale, x):
    (y := x.clone()).register_hook(scale)
    return torch.autograd.grad(y, x)[0]


def through_unpacking(scale, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, scale):
        return torch.autograd.grad(x * x, x)[0]


def in_an_operator():
    (read, write), name = in_a_closure(), f"scale{next(OPERATORS)}"
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, lambda x: x * read(), "CompositeImplicitAutograd")
    scale = getattr(torch.ops.guards, name)
    return lambda: scale(torch.ones(())), write


LIBRARY, OPERATORS = torch.library.Library("guards", "DEF"), itertools.count()


class Positional:
    __match_args__ = ("factor",)


class Row(collections.abc.Sequence):
    def __len__(self):
        return 1

    def __getitem__(self, at):
        return [self.factor][at]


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
    "property by getattr": in_an_attribute(
        lambda owner: getattr(owner, "twice", 1), lambda: holder(twice=property(lambda self: 2 * self.factor))
    ),
    "alias by getattr": in_an_attribute(lambda owner: getattr(owner, "alias", 1), Mapped),
    "dictionary by getattr": in_an_attribute(lambda owner: sum(getattr(owner, "__dict__", {}).values())),
    "pattern": in_an_attribute(in_a_pattern, Positional),
    "sequence": in_an_attribute(lambda owner: torch.tensor(owner)[0], Row),
    "attribute of a number": in_an_attribute(lambda owner: owner.factor, type("Rate", (float,), {})),
    "attribute of a string": in_an_attribute(lambda owner: owner.factor, type("Name", (str,), {})),
    "key": in_a_key,
    "import_module": in_a_module(lambda _: importlib.import_module("some_settings").factor),
    "operator": in_an_operator,
    "hook": inside(through_a_hook),
    "unpacking": inside(through_unpacking),
    "func.grad": inside(lambda scale, x: torch.func.grad(scale)(x.detach())),
    "vmap": inside(lambda scale, _: torch.vmap(scale)(torch.arange(2))[1]),
    "checkpoint without gradients": inside(
        torch.no_grad()(functools.partial(checkpoint, use_reentrant=False))
    ),
    "checkpoint": inside(functools.partial(checkpoint, use_reentrant=False)),
    "reentrant checkpoint": inside(functools.partial(checkpoint, use_reentrant=True)),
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


class Scaling(torch.overrides.TorchFunctionMode):
    def __init__(self, factor):
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * self.factor if func is torch.sin else result


@pytest.mark.parametrize("is_replaced", [False, True])
@as_eager
def test_a_function_mode_around_the_call(lib, is_replaced):
    step, mode, results = lib.compile(lambda x: torch.sin(x)), Scaling(1.0), []
    for at in range(12):
        if at == 8:
            mode = Scaling(1.0) if is_replaced else mode
            mode.factor = 0.5
        with mode:
            results.append(step(torch.ones(2)))
    return results


def test_a_default_device_around_the_call():
    step, x = anfora.torch.compile(lambda x: (x + 1, torch.ones(2))), torch.ones(2)
    for device in ["cpu"] * 8 + ["meta"]:
        with torch.device(device):
            assert step(x)[1].device.type == device
    assert is_skipped(step)


def patched(owner, name, new):
    return lambda *_: mock.patch.object(owner, name, new)


def with_a_parameter_twice(model, optimizer):
    optimizer.param_groups[0]["params"].append(model[0].bias)
    return contextlib.nullcontext()


def with_a_hook_on_all(model, _):
    def hook(gradients):
        model[0].bias.data.add_(gradients[0].sum())

    register_multi_grad_hook(list(model.parameters()), hook)
    return contextlib.nullcontext()


CHANGES = {
    "zero_grad": patched(torch.optim.Optimizer, "zero_grad", lambda *_: None),
    "update": patched(sys.modules["torch.optim.adam"], "adam", lambda *_, **__: None),
    "state": patched(torch.optim.Adam, "_init_group", lambda *_: False),
    "backward": patched(torch.autograd, "backward", lambda y, *_, run=torch.autograd.backward, **__: run(-y)),
    "duplicate": with_a_parameter_twice,
    "hook on all": with_a_hook_on_all,
}


@pytest.mark.parametrize("change", CHANGES)
@as_eager
def test_what_a_recording_stands_for_is_changed(lib, change):
    optimizer = torch.optim.Adam((model := net()).parameters(), lr=0.02, eps=1e-3)
    step = lib.train_step(model, optimizer, classify)
    losses = [step(*batch) for batch in batches(count=7)]
    with CHANGES[change](model, optimizer):
        return losses + [step(*batch) for batch in batches(count=5)], model


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_an_optimizer_that_nothing_has_changed_is_one_operator(name):
    model = net()
    step = anfora.torch.train_step(model, getattr(torch.optim, name)(model.parameters()), classify)
    step(*batches(count=1)[0])
    assert step._cache.optimizers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_inside", [False, True])
def test_anomaly_detection_names_the_operator(is_inside):
    @anfora.torch.compile
    def step(x):
        with torch.autograd.set_detect_anomaly(True) if is_inside else contextlib.nullcontext():
            return torch.autograd.grad((x * weight).sqrt().sum(), weight)

    weight = torch.ones(2, requires_grad=True)
    for _ in range(6):
        step(torch.ones(2))
    with (
        torch.autograd.set_detect_anomaly(not is_inside),
        pytest.raises(RuntimeError, match=r"MulBackward0.*nan"),
    ):
        step(torch.zeros(2))


@pytest.mark.parametrize("key", [id, lambda x: x])
@as_eager
def test_an_argument_is_known_by_its_identity(lib, key):
    inputs = [torch.ones(2) for _ in range(9)]
    factors = {key(inputs[-1]): 2.0}
    step = lib.compile(lambda x: x * factors.get(id(x) if key is id else x, 1.0))
    return list(map(step, inputs))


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


KERNEL_FLAGS = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "cudnn": lambda: torch.backends.cudnn.flags(enabled=False),
}


@pytest.mark.parametrize("name", KERNEL_FLAGS)
@as_eager
def test_a_choice_of_kernels_that_is_undone_does_not_keep_python_running(lib, name):
    def loss(model, x, y):
        with KERNEL_FLAGS[name]():
            return classify(model, x, y)

    model = net()
    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches(count=20)], model, is_skipped(step)


@as_eager
def test_a_choice_of_kernels_that_stays_is_made_again(lib):
    def loss(model, x, y):
        torch.backends.cuda.enable_flash_sdp(True)
        return classify(model, x, y)

    model, seen = net(), []
    step = lib.train_step(model, sgd(model), loss)
    with sdpa_kernel(SDPBackend.MATH):
        for at, batch in enumerate(batches(count=20)):
            torch.backends.cuda.enable_flash_sdp(at != 15)
            step(*batch)
            seen.append(torch.backends.cuda.flash_sdp_enabled())
    return seen, model
