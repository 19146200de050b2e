"""Attention by PyTorch's own kernels, which the host calls between a step's graphs.

Without a GPU the step runs in the emulator. PyTorch's four operators then get kernels for the CPU, which hold
their callers to what the CUDA source assumes, and lay out the forward pass as its meta kernels say.
"""

import contextlib
import copy
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch_support import Twins, sgd

import anfora.torch
from anfora._native import TorchDevice
from anfora.torch._run.attention import AttentionKernels, Pass

aten = torch.ops.aten
FLASH, EFFICIENT = (
    [f"_{kind}_attention_{way}" for way in ("forward", "backward")] for kind in ("flash", "efficient")
)
# Clipping holds the updates back, and PyTorch is called only before the first of them.
CLIPPED = {"strict": True, "max_grad_norm": 1e3}


class Layer(nn.Module):
    def __init__(self, heads=2, key_heads=2, width=8, value_width=8, **options):
        super().__init__()
        self.sizes = [(heads, width), (key_heads, width), (key_heads, value_width)]
        self.project = nn.Linear(16, sum(map(math.prod, self.sizes)), bias=False)
        self.mix, self.options = (
            nn.Linear(heads * value_width, 16),
            options | {"enable_gqa": heads > key_heads},
        )

    def forward(self, x, keys=None):
        parts = (4 * self.project(x)).split(list(map(math.prod, self.sizes)), -1)
        query, key, value = (
            it.unflatten(-1, size).transpose(1, 2) for it, size in zip(parts, self.sizes, strict=True)
        )
        y = F.scaled_dot_product_attention(query, key[:, :, :keys], value[:, :, :keys], **self.options)
        return self.mix(y.transpose(1, 2).flatten(2))


def loss(model, x, keys=None):
    return (model(x, keys).float() - x).square().mean()


@contextlib.contextmanager
def deterministic(is_on=True, warn_only=False):
    torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def scores_of(query, key, is_causal, scale):
    scores = scale * query @ key.mT
    return scores.masked_fill(~torch.ones_like(scores, dtype=bool).tril(), -math.inf) if is_causal else scores


def stand_in(name, machine):
    operator, is_flash = getattr(aten, name).default, name in FLASH

    def kernel(*args, **kwargs):
        given = SimpleNamespace(
            **dict(zip((it.name for it in operator._schema.arguments), args, strict=False)), **kwargs
        )
        batch, queries, heads, _ = given.query.shape
        is_causal = given.is_causal if is_flash else {0: False, 1: True}[given.custom_mask_type]
        for x in (given.query, given.key, given.value):
            assert x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(by % 8 == 0 for by in x.stride()[:3])
        if is_flash:
            assert given.query.itemsize == 2 and given.key.shape == given.value.shape
            assert queries == given.key.size(1) or not is_causal
        else:
            assert heads == given.key.size(2)
        group = heads // given.key.size(2)
        query = given.query.transpose(1, 2).float()
        key, value = (x.transpose(1, 2).float().repeat_interleave(group, 1) for x in (given.key, given.value))
        scores = scores_of(query, key, is_causal, given.scale * machine.error)
        machine.calls[name, queries] += 1
        if machine.calls.total() == machine.failing_call:
            raise RuntimeError("it is broken")
        if name.endswith("forward"):
            meta = operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs)
            results = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="cpu"), meta)
            results[0].copy_((scores.softmax(-1) @ value).transpose(1, 2))
            results[1].fill_(math.inf)[..., :queries] = scores.logsumexp(-1)
            return results
        assert given.logsumexp.is_contiguous()
        if is_flash:
            assert (
                given.logsumexp.shape == (batch, heads, queries)
                and torch.are_deterministic_algorithms_enabled()
            )
        else:
            assert given.logsumexp.shape == (batch, heads, math.ceil(queries / 32) * 32)
            assert given.out.is_contiguous() and given.num_splits_key == 1
        seed, output = (x.transpose(1, 2).float() for x in (args[0], given.out))
        weights = (scores - given.logsumexp[..., :queries, None]).exp()
        of_products = given.scale * weights * (seed @ value.mT - (seed * output).sum(-1, keepdim=True))
        shared = (it.to(given.key.dtype) for it in (of_products.mT @ query, weights.mT @ seed))
        results = of_products @ key, *(it.unflatten(1, (-1, group)).sum(2) for it in shared)
        results = tuple(it.transpose(1, 2).to(given.key.dtype) for it in results)
        return results if is_flash else (*results, None)

    return kernel


@pytest.fixture
def machine(monkeypatch):
    if not hasattr(TorchDevice, "emulated_cuda"):
        pytest.skip("needs the feature `emulator`")
    torch.manual_seed(0)
    machine = SimpleNamespace(calls=Counter(), error=1.0, free=math.inf, can_use=True, failing_call=None)
    # Trials have 256 queries.
    machine.called = lambda queries: [name for name, length in machine.calls if length == queries]

    def allocate(size, *_):
        if size > machine.free:
            raise torch.OutOfMemoryError

    for name in ("stream", "default_stream", "device", "caching_allocator_delete"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "caching_allocator_alloc", allocate)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=4)
    )
    for name in ("can_use_flash_attention", "can_use_efficient_attention"):
        monkeypatch.setattr(torch.backends.cuda, name, lambda _: machine.can_use)
    monkeypatch.setenv("CXXFLAGS", "-O1")
    device = TorchDevice.emulated_cuda(kernels=AttentionKernels(torch.device("cpu")))
    monkeypatch.setattr("anfora.torch._run.cache.native_device", lambda *_: device)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in FLASH + EFFICIENT:
            library.impl(name, stand_in(name, machine), "CPU")
        yield machine


@pytest.mark.parametrize(
    ("layer", "keys", "expected"),
    [
        ({"is_causal": True}, None, EFFICIENT),
        ({"is_causal": True, "value_width": 16, "scale": 0.2}, 257, EFFICIENT),
        ({"key_heads": 1}, None, []),
    ],
)
def test_floats(machine, layer, keys, expected):
    Twins(Layer(**layer), loss, **CLIPPED).train(torch.randn(2, 260, 16), keys, steps=2)
    assert machine.called(260) == expected


def errors_in_halves(layer, x, keys=None):
    """Of a compiled module's gradients and of eager's, both under autocast, against those in f64."""
    models = anfora.torch.compile(copy.deepcopy(layer), strict=True), copy.deepcopy(layer)
    (layer.double()(x.double(), keys) - x).square().mean().backward()
    errors = []
    for model in models:
        torch.autocast(x.device.type, torch.bfloat16)(loss)(model, x, keys).backward()
        pairs = zip(model.parameters(), layer.parameters(), strict=True)
        errors.append(max((found.grad - exact.grad).norm() / exact.grad.norm() for found, exact in pairs))
    return errors


@pytest.mark.parametrize(
    ("layer", "keys", "setting", "expected"),
    [
        ({"is_causal": True, "heads": 4}, None, (True, False), FLASH),
        ({}, 20, (False, False), FLASH[:1]),
        ({}, 20, (True, True), FLASH[:1]),
        ({"is_causal": True}, 20, (True, False), []),
    ],
)
def test_half_floats(machine, layer, keys, setting, expected):
    with deterministic(*setting):
        found, eager = errors_in_halves(Layer(**layer), torch.randn(2, 33, 16), keys)
    assert found <= 1.5 * eager and machine.called(33) == expected


def in_halves(layer, **options):
    autocast = torch.autocast("cpu", torch.bfloat16)
    return anfora.torch.train_step(layer, sgd(layer.parameters()), autocast(loss), strict=True, **options)


def test_a_kernel_that_pytorch_would_not_use_is_left_alone(machine):
    machine.can_use = False
    assert in_halves(Layer())(torch.randn(2, 33, 16)).isfinite() and not machine.calls


def test_a_wrong_kernel_fails_its_trial(machine):
    machine.error = 1.1
    with pytest.raises(anfora.Error, match="failed the trial of LibraryAttention"):
        in_halves(Layer())(torch.randn(2, 33, 16))
    assert not machine.called(33)


def test_a_tight_budget_does_without_their_memory(machine):
    x = torch.randn(2, 260, 16)
    for budget, expected in [(4 << 20, []), (1 << 30, EFFICIENT)]:
        twins = Twins(Layer(), loss, memory_budget=budget, **CLIPPED).train(x)
        assert twins.step.peak_memory(x) <= budget and machine.called(260) == expected


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_call_that_fails_changes_nothing(machine, max_grad_norm):
    model, x = nn.Sequential(Layer(), Layer(), Layer()), torch.randn(2, 260, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    step = anfora.torch.train_step(
        model, optimizer, lambda m, x: (m(x) - x).square().mean(), strict=True, max_grad_norm=max_grad_norm
    )
    step(x)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    calls = sum(count for (_, queries), count in machine.calls.items() if queries == 260)
    assert calls == 6 if max_grad_norm else calls >= 3
    for call in range(calls):
        machine.failing_call = machine.calls.total() + call + 1
        with pytest.raises(anfora.Error, match="it is broken"):
            step(x)
        torch.testing.assert_close(
            [model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0
        )


def test_a_shortage_changes_nothing(machine):
    layer, x = Layer(), torch.randn(2, 33, 16)
    step = in_halves(layer)
    step(x)
    before, machine.free = copy.deepcopy(layer.state_dict()), 1 << 20
    assert step.peak_memory(x) > machine.free
    with pytest.raises(anfora.Error, match="not enough memory"):
        step(x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.needs("a GPU")
@pytest.mark.parametrize("is_half", [False, True])
def test_on_a_gpu(monkeypatch, is_half):
    """With a head for each multiprocessor, and a length that cuDNN is not offered."""
    gpu, attend, passes = torch.cuda.get_device_properties(), AttentionKernels.attend, set()

    def measured(kernels, description, *rest):
        held, call = torch.cuda.memory_allocated(), Pass._make(description)
        torch.cuda.reset_peak_memory_stats()
        attend(kernels, description, *rest)
        if call.arrays[0][0][2] == 1500:
            assert torch.cuda.max_memory_allocated() - held <= kernels.workspace_bytes(description)
            passes.add(call.is_backward)

    monkeypatch.setattr(AttentionKernels, "attend", measured)
    cast = torch.autocast("cuda", torch.bfloat16, enabled=is_half)
    with deterministic(is_half), torch.cuda.stream(torch.cuda.Stream()):
        layer = Layer(width=64, value_width=64, is_causal=True).cuda()
        x = torch.randn(gpu.multi_processor_count // 2, 1500, 16, device="cuda")
        models = [copy.deepcopy(layer) for _ in range(2)]
        for model in models:
            anfora.torch.train_step(model, sgd(model.parameters()), cast(loss), **CLIPPED)(x)
        torch.testing.assert_close(*(it.state_dict() for it in models), rtol=0, atol=0)
        if is_half:
            found, eager = errors_in_halves(layer, x)
            assert found <= 1.5 * eager
        else:
            Twins(layer, loss, **CLIPPED).train(x, steps=2)
    assert passes == (set() if is_half and gpu.major == 9 else {False, True})
