"""A compiled module or optimizer inside an eager loop: gradients ahead, unread results, memory and parts."""

import copy
import datetime
import functools
import gc
import io
import itertools
import resource
import subprocess
import sys
import typing
import warnings
import weakref
from collections import UserDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_torch_loops import SoftSign
from torch import nn, randint, randn
from torch.utils.checkpoint import checkpoint
from torch_loops import as_eager, batches, classify, net, sgd

import anfora.torch
from anfora.torch._run import memory
from anfora.torch._run.checksums import by_sums
from anfora.torch._run.unread import Unread


class LanguageModel(nn.Module):
    """With 4,096 words, its logits are far larger than what they are made from."""

    def __init__(self, words):
        super().__init__()
        self.words, self.body = nn.Embedding(words, 6), net(6)

    def forward(self, ids):
        logits = F.linear(self.body(self.words(ids)), self.words.weight)
        labels = ids.roll(1).flatten()
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels), logits


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, dy: 2 * dy)


def hooked(model, loss, logits):
    logits.register_hook(lambda gradient: gradient.flip(0))
    loss.backward()


def hooked_through_data(model, loss, logits):
    @logits.register_hook
    def clamp(gradient):
        gradient.data.clamp_(min=0)

    loss.backward()


def retained(model, loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad.abs().sum()


def twice(model, loss, logits):
    loss.backward(retain_graph=True)
    (3 * loss).backward()


def second_order(model, loss, logits):
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    sum(x.square().sum() for x in gradients).backward()


def read_after_a_change(model, loss, logits):
    loss.backward()
    model.words.weight.data.mul_(0.9)
    return logits.detach().numpy().std().item()


def saved(model, loss, logits):
    torch.save(logits, file := io.BytesIO())
    loss.backward()
    return torch.load(io.BytesIO(file.getvalue())).std()


def anomalies(model, loss, logits):
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()


USES = {
    "plain": lambda model, loss, logits: loss.backward(),
    "scaled": lambda model, loss, logits: (loss / 4).backward(),
    "both": lambda model, loss, logits: (loss + logits.square().mean()).backward(),
    "logits alone": lambda model, loss, logits: logits.square().mean().backward(),
    "by the logits": lambda model, loss, logits: torch.autograd.grad(loss, logits)[0].abs().sum(),
    "by one weight": lambda model, loss, logits: torch.autograd.grad(loss, model.body[0].bias)[0],
    "custom function": lambda model, loss, logits: (loss + Doubled.apply(logits).square().mean()).backward(),
    "no backward": lambda model, loss, logits: None,
    **{use.__name__: use for use in (hooked, hooked_through_data, retained, twice, second_order)},
    **{use.__name__: use for use in (read_after_a_change, saved, anomalies)},
}


@pytest.mark.parametrize("words", [9, 8192])
@pytest.mark.parametrize("use", USES)
@as_eager
def test_any_use_of_a_loss_and_its_logits(lib, use, words):
    model, seen = lib.compile(LanguageModel(words), strict=True), []
    optimizer = sgd(model)
    # The first two calls are recorded, and the others skipped.
    for name in [use] * 2 if words == 9 else ["plain", "scaled", use, use]:
        loss, logits = model(randint(words, (4, 20)))
        seen += [loss, USES[name](model, loss, logits), [copy.deepcopy(p.grad) for p in model.parameters()]]
        optimizer.step()
        optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("words", [9, 4096])
@as_eager
def test_a_loop_of_calls_that_are_all_alike(lib, words):
    model, losses = lib.compile(LanguageModel(words), strict=True), []
    optimizer = sgd(model)
    for _ in range(8):
        losses.append(model(randint(words, (4, 20)))[0])
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, model


def test_logits_that_nobody_reads_are_never_made():
    eager = LanguageModel(4096)
    model = anfora.torch.compile(copy.deepcopy(eager))
    for rows in (4, 4, 5, 6):
        loss, logits = model(ids := randint(4096, (rows, 20)))
        loss.backward()
        assert type(logits) is Unread and logits.shape == (rows, 20, 4096) and logits.requires_grad
    assert not any(size >= logits.numel() for size in model._compiled_call_impl._cache.pool._given)
    top = anfora.torch.compile(lambda x: x.amax(-1), strict=True)(logits)
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(top, eager(ids)[1].amax(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_and_its_activation_are_computed_again_from_what_is_saved_anyway(dtype):
    def block():
        return nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.Hardswish()

    eager, x = nn.Sequential(*block(), *block(), *block()).to(dtype), randn(8, 16, 32, 32).to(dtype)
    model = anfora.torch.compile(copy.deepcopy(eager), strict=True)
    for each in (model, eager):
        each(x).float().sin().mean().backward()
    (slab,) = model._compiled_call_impl._cache.slabs._slabs
    # Each convolution's result, and the operands of the last two.
    assert 5 <= len(slab.memory) / x.nbytes < 5.1
    for found, expected in zip(model.parameters(), eager.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() <= (
            1e-3 if dtype.itemsize == 4 else 0.05
        ) * expected.grad.norm()


@as_eager
def test_an_input_that_pytorch_does_not_save_may_change_before_backward(lib):
    weight, results = randn(5, 3).requires_grad_(), []
    function = lib.compile(lambda x, y: ((x + weight).sin() * y.float()).tanh() * 2)
    for _ in range(4):
        x, y = randn(5, 3), randn(5, 3).bfloat16()
        loss = function(x, y).sum()
        x.zero_(), y.zero_(), weight.data.mul_(0.5)
        results += torch.autograd.grad(loss, weight)
    return results


@pytest.mark.needs("Linux")
def test_a_module_runs_on_pytorchs_threads_but_not_in_a_forked_child():
    script = """if True:
        import os, signal, torch, anfora.torch
        names = lambda: {open(f"/proc/self/task/{it}/comm").read() for it in os.listdir("/proc/self/task")}
        torch.set_num_threads(3)
        model, x = torch.nn.Linear(512, 512), torch.randn(512, 512)
        expected = model(x).detach().numpy()
        agrees = lambda: abs(model(x).detach().numpy() - expected).max() < 1e-4
        anfora.torch.compile(model, strict=True)
        assert agrees() and "anfora-1\\n" not in names()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not (agrees() and "anfora-1\\n" in names()))
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_saved_values_take_the_same_memory_at_any_length_until_training_ends():
    model = anfora.torch.compile(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 3)))
    cache, addresses = model._compiled_call_impl._cache, set()
    for rows in (200, 400, 300, 400, 250):
        model(randn(rows, 8)).sum().backward()
        (slab,) = cache.slabs._slabs
        addresses |= {slab.memory.data_ptr()} if rows > 200 else set()
    assert len(addresses) == 1
    with torch.no_grad():
        for _ in range(70):
            model(randn(5, 8))
    assert not cache.slabs._slabs


def test_the_gradients_of_a_tied_weight_are_summed_in_place():
    model = anfora.torch.compile(LanguageModel(8192))
    model(randint(8192, (4, 20)))[0].backward()
    gradient = model.words.weight.grad
    blocks = model._compiled_call_impl._cache.pool._given[gradient.nbytes]
    assert gradient.data_ptr() in [block.data_ptr() for block in blocks]


def test_logits_are_read_in_the_call_that_was_recorded():
    eager, ids = LanguageModel(4096), randint(4096, (4, 20))
    torch.testing.assert_close(anfora.torch.compile(copy.deepcopy(eager))(ids), eager(ids))


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda w: w.data, lambda w: w.detach().numpy()])
def test_a_weight_that_changes_before_backward_is_an_error(view):
    model = anfora.torch.compile(LanguageModel(9))
    loss, _ = model(randint(9, (4, 20)))
    view(model.body[2].weight)[-1, -1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_that_were_never_asked_for_are_freed():
    model = anfora.torch.compile(LanguageModel(4096))
    loss, logits = model(ids := randint(4096, (4, 20)))
    gc.disable()
    try:
        batch = weakref.ref(ids)
        model(ids.clone())
        gc.collect()
        del loss, logits, ids
        assert batch() is None
    finally:
        gc.enable()


class Deep(nn.Module):
    def __init__(self, reentrant=None, dropout=0.0):
        super().__init__()
        layers = (
            nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Dropout(dropout), nn.Linear(256, 8))
            for _ in range(6)
        )
        self.first, self.layers, self.reentrant = nn.Linear(8, 8), nn.ModuleList(layers), reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + (
                layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
            )
        return x


def gradients_and_bytes(model, call):
    """Those of a forward and backward pass, and what is kept in between."""
    torch.manual_seed(1)
    y = call(randn(4096, 8))
    caches = [x._compiled_call_impl._cache for x in model.modules() if x._compiled_call_impl]
    kept = sum(size * len(blocks) for cache in caches for size, blocks in cache.pool._given.items())
    kept += sum(len(slab.memory) for cache in caches for slab in cache.slabs._slabs)
    y.square().mean().backward()
    return [p.grad for p in model.parameters()], kept


@pytest.fixture(scope="module")
def unchecked():
    torch.manual_seed(0)
    model = anfora.torch.compile(Deep(dropout=0.1))
    return gradients_and_bytes(model, model)


@pytest.mark.parametrize("how", ["inside", "reentrant", "around"])
def test_a_checkpoint_saves_memory_and_keeps_its_masks(how, unchecked):
    torch.manual_seed(0)
    model = Deep({"inside": False, "reentrant": True}.get(how), dropout=0.1)
    anfora.torch.compile(model, strict=True)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if how == "around" else model
    gradients, kept = gradients_and_bytes(model, call)
    torch.testing.assert_close(gradients, unchecked[0])
    assert kept < unchecked[1] / 10


def test_a_checkpoint_saves_memory_in_a_whole_step():
    x, peaks, models = randn(4096, 8), [], []
    for reentrant in (None, False):
        torch.manual_seed(0)
        models.append(model := Deep(reentrant))
        step = anfora.torch.train_step(
            model, sgd(model), lambda m, x: m(x).square().mean(), disable=["blocks"]
        )
        peaks.append(step.peak_memory(x))
        [step(x) for _ in range(3)]
        assert step._skipper.skips
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert peaks[1] < peaks[0] / 2


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_step_that_would_not_fit_recomputes_and_says_so_once(is_whole, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 30e6)
    eager = Deep()
    model = copy.deepcopy(eager)

    def train(model, x):
        model(x).square().mean().backward()

    step = anfora.torch.Compiled(train, disable=["blocks"]) if is_whole else train
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for rows in (64, 4096, 4096, 5000):
            step(
                model if is_whole or model._compiled_call_impl else anfora.torch.compile(model),
                x := randn(rows, 8),
            )
            train(eager, x)
            assert len(said) == (rows > 64)
    assert "computes some values twice" in str(said[0].message)
    torch.testing.assert_close(*([p.grad for p in x.parameters()] for x in (model, eager)))
    assert not is_whole or step.peak_memory(model, x) < 24e6


@pytest.mark.needs("Linux")
def test_a_limit_on_the_process_counts_as_the_end_of_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20), before[1]))
    try:
        assert 150 << 20 < memory.free_bytes() < 210 << 20
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, SoftSign])
@pytest.mark.parametrize("is_scheduled_first", [False, True])
@as_eager
def test_a_compiled_optimizer(lib, kind, is_scheduled_first):
    optimizer, calls = kind((model := net()).parameters(), 0.01), []
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) if is_scheduled_first else None
    assert lib.compile(optimizer, strict=True) is optimizer
    schedule = schedule or torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        for at, batch in enumerate(batches(count=8)):
            classify(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if at == 4:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                optimizer.register_step_post_hook(lambda *_: calls.append(1))
    return model, optimizer, calls, copy.deepcopy(optimizer)


@as_eager
def test_a_compiled_optimizer_whose_class_gets_another_step(lib):
    class Patched(torch.optim.SGD):
        pass

    optimizer = lib.compile(Patched((model := net()).parameters(), 0.1))
    for at, batch in enumerate(batches(count=8)):
        if at == 5:
            Patched.step = lambda self: model[0].bias.data.add_(1)
        classify(model, *batch).backward()
        optimizer.step()
    return model


@as_eager
def test_a_compiled_module_whose_class_gets_another_call(lib):
    class Patched(nn.Linear):
        pass

    model, x = lib.compile(Patched(3, 2)), randn(4, 3)
    outer, results = lib.compile(lambda x: 2 * model(x)), []
    for at in range(10):
        if at == 5:
            Patched._call_impl = lambda self, x: self.forward(x) + 1
        results += [outer(x), model(x)]
    return results


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.ReLU(inplace=True), nn.Softmax(1)])
@pytest.mark.parametrize("change", [lambda y: y.data.clamp_(0.3, 0.4), lambda y: y.detach().numpy().fill(1)])
def test_a_change_to_a_result_that_pytorch_would_have_saved_is_refused(last, change):
    model = anfora.torch.compile(nn.Sequential(net(), last))
    for _ in range(4):
        change(y := model(randn(5, 6)))
        with pytest.raises(RuntimeError, match=r"a result of shape \(5, 3\)"):
            y.sum().backward()


def test_a_write_that_leaves_a_saved_result_equal_is_refused_as_in_eager():
    for model in (layers := nn.Sequential(net(), nn.ReLU()), anfora.torch.compile(copy.deepcopy(layers))):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(randn(5, 6)).mul_(1).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (3, 4, 5)])
def test_the_checksum_for_a_gpu_sees_a_changed_element(shape, dtype):
    y = torch.full(shape, 0.5, dtype=dtype).permute(tuple(reversed(range(len(shape)))))
    before = by_sums({0: y, 1: y > 0})
    assert by_sums({0: y, 1: y > 0}) == before
    y.data[(0,) * y.ndim] = 0.25
    assert by_sums({0: y, 1: y > 0})[0] != before[0]


@pytest.mark.parametrize("how", ["norm", "inside", "around"])
@as_eager
def test_a_change_to_a_result_that_pytorch_does_not_save(lib, how):
    layers = nn.Sequential(net(), nn.LayerNorm(3) if how == "norm" else nn.Sigmoid())
    checkpointed = functools.partial(checkpoint, use_reentrant=False)
    model = lib.compile(functools.partial(checkpointed, layers) if how == "inside" else layers)
    for x, _ in batches(count=4):
        y = checkpointed(model, x) if how == "around" else model(x)
        y.mul_(2).square().sum().backward()
    return [p.grad for p in layers.parameters()]


@as_eager
def test_a_compiled_optimizer_calls_its_closure_as_often(lib):
    optimizer, (batch,) = (
        lib.compile(torch.optim.LBFGS((model := net()).parameters(), max_iter=3)),
        batches(count=1),
    )
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(classify(model, *batch))
        losses[-1].backward()
        return losses[-1]

    return optimizer.step(closure), optimizer.step(closure=closure), losses, model


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_module_that_adds_to_its_argument_is_skipped(kind):
    class Adding(nn.Linear):
        def forward(self, features):
            features["y"] = super().forward(features.pop("x"))
            return features

    model = anfora.torch.compile(Adding(6, 3))
    for rows in (2, 2, 2, 3, 4):
        features = kind(x=(x := randn(rows, 6)), name="first")
        assert model(features) is features and list(features) == ["name", "y"]
        torch.testing.assert_close(features["y"], F.linear(x, model.weight, model.bias))
    assert model._compiled_call_impl._skipper.skips == 3


def test_other_libraries_annotations_do_not_keep_python_running():
    class Annotated(nn.Linear):
        def forward(self, x):
            return super().forward(typing.cast(typing.Callable[[], torch.Tensor], x))

    model = anfora.torch.compile(Annotated(6, 3))
    for clock in (datetime.datetime, datetime.date, datetime.time, datetime.timezone):
        assert typing.Callable[[], clock]
        model(randn(2, 6))
    assert model._compiled_call_impl._skipper.skips == 2


class Counting(nn.Module):
    """Its own Python can never be skipped."""

    def __init__(self):
        super().__init__()
        self.block, self.calls = net(), itertools.count()

    def forward(self, x):
        next(self.calls)
        return F.dropout(self.block(x), 0.5)


def test_a_module_whose_sizes_keep_changing_is_compiled_in_parts():
    model = anfora.torch.compile(Counting())
    for rows in range(2, 30):
        model(randn(rows, 6)).sum().backward()
    assert next(model.calls) == 28
    assert (model._compiled_call_impl.captures, model.block._compiled_call_impl.captures) == (1, 2)
    assert "around its blocks" in anfora.torch.explain(model, randn(2, 6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_under_a_checkpoint_stays_whole_and_keeps_its_masks(reentrant):
    model, last = anfora.torch.compile(Counting()), nn.Parameter(torch.ones(3))
    inputs = [randn(rows, 6, requires_grad=True) for rows in (2, 3, 4)]
    outputs = [checkpoint(lambda x: model(x) * last, x, use_reentrant=reentrant) for x in inputs]
    torch.cat(outputs).sum().backward()
    torch.testing.assert_close(last.grad, torch.cat(outputs).sum(0))
    assert model.block._compiled_call_impl is None
