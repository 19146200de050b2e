"""A compiled step shares the module and the optimizer with eager code, and follows what is done to them."""

import copy
import io
import os
import subprocess
import sys
import threading
import time
import warnings
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim, randn
from torch_support import Twins, eager_step, holding, sgd, weighted

import anfora
from anfora.torch import FTRL, eval_step, train_step


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def batch(rows=5):
    return randn(rows, 4), randn(rows, 3)


adam = partial(optim.Adam, lr=0.01)

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1, weight_decay=0.1, maximize=True),
    partial(optim.SGD, lr=0.1, dampening=0.3),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, fused=True),
    partial(optim.Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2),
    partial(optim.Adam, lr=torch.tensor(0.01), amsgrad=True, maximize=True, betas=(0.5, 0.5)),
    partial(optim.AdamW, lr=0.01, weight_decay=0.5, fused=True),
    partial(optim.RMSprop, lr=0.01, alpha=0.8, weight_decay=0.1),
    partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True, eps=1e-3, maximize=True),
    partial(optim.Adagrad, lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2, weight_decay=0.1),
    partial(FTRL, lr=0.1, l1=0.05, l2=0.1, weight_decay=0.1),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_agree_with_eager_steps_in_between(optimizer):
    twins = Twins(net(), mse, optimizer).train(*batch(), steps=2)
    data = batch()
    for model, own in zip(twins.models, twins.optimizers, strict=True):
        eager_step(model, own, mse, *data)
    twins.train(*batch(), steps=2)
    assert twins.step.captures == 1


def test_a_centred_variance_stays_positive_where_its_mean_square_is_flushed():
    model = holding(w=torch.ones(1))
    optimizer = optim.RMSprop(model.parameters(), centered=True)
    step = train_step(model, optimizer, lambda m: m.w.sum() * 1e-19)
    for _ in range(100):
        step()
    assert model.w.item() == 1


def test_ftrl_follows_its_formula():
    model = holding(w=torch.tensor([1.0, 0.0]))
    optimizer = FTRL(model.parameters(), lr=0.5, l1=0.2, l2=0.25, initial_accum=9.0)
    train_step(model, optimizer, lambda m: m.w @ torch.tensor([4.0, 0.1]))()
    # accum is 25, linear is 4 - (5 - 3) / 0.5 * 1 = 0 for the first weight and 0.1 for the second.
    assert model.w.tolist() == [0.0, 0.0]
    train_step(model, optimizer, lambda m: m.w[0] * 12)()
    assert model.w[0].item() == pytest.approx((0.2 - 12) / (13 / 0.5 + 0.5))


def test_groups_and_a_scheduler_need_no_new_program():
    def grouped(parameters):
        first, *rest = parameters
        return optim.AdamW([{"params": [first], "weight_decay": 0.5}, {"params": rest, "weight_decay": 0}])

    twins = Twins(net(), mse, grouped, max_grad_norm=0.1)
    schedules = [optim.lr_scheduler.OneCycleLR(own, [0.1, 0.01], total_steps=8) for own in twins.optimizers]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(6):
            twins.train(*batch())
            for schedule in schedules:
                schedule.step()
    assert twins.step.captures == 1


def test_clipping_limits_the_norm():
    Twins(net(), mse, max_grad_norm=0.01).train(*batch(), steps=2)
    Twins(net(), mse, max_grad_norm=100.0).train(*batch(), steps=2)


def test_accumulation_uses_the_mean_gradient_of_unequal_batches():
    twins = Twins(net(), mse, partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5), accumulate=3)
    for _ in range(2):
        batches = [batch(rows) for rows in (5, 2, 4)]
        for data in batches:
            torch.testing.assert_close(twins.step(*data), mse(twins.eager, *data))
        eager_step(twins.eager, twins.optimizers[0], lambda m, all: sum(mse(m, *b) for b in all) / 3, batches)
        twins.compare()


def test_checkpoints_load_into_a_running_step():
    twins = Twins(net(), mse, adam).train(*batch(), steps=2)
    file = io.BytesIO()
    torch.save((twins.compiled.state_dict(), twins.optimizers[1].state_dict()), file)
    twins.train(*batch(), steps=2)
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    twins.train(*batch(), steps=2)
    assert twins.step.captures == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].weight.data.mul_(2),
        lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
        lambda m: setattr(m[0].weight, "data", m[0].weight.data.T.contiguous().T),
        lambda m: m[0].requires_grad_(False),
        lambda m: m.__setitem__(1, nn.ReLU()),
        lambda m: m[2].register_forward_hook(lambda module, x, y: y * 2),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m[:1].state_dict().items()}, False, assign=True),
    ],
)
def test_changes_to_the_module_are_noticed(change):
    twins = Twins(net(), mse, adam).train(*batch())
    for model in twins.models:
        change(model)
    found = twins.step(*(data := batch()))
    torch.testing.assert_close(found, eager_step(twins.eager, twins.optimizers[0], mse, *data))
    torch.testing.assert_close(twins.compiled.state_dict(), twins.eager.state_dict())


def test_a_parameter_that_thaws_has_its_own_step_count():
    model = net()
    model[0].requires_grad_(False)
    twins = Twins(model, mse, adam).train(*batch(), steps=3)
    for twin in twins.models:
        twin[0].requires_grad_(True)
    twins.train(*batch(), steps=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["step"].fill_(40),
        lambda state: state["step"].numpy().fill(40),
        lambda state: setattr(state["step"], "data", torch.tensor(40.0)),
        lambda state: state.update(step=torch.tensor(40.0, dtype=torch.float64)),
        lambda state: state.update(step=torch.tensor(40)),
        lambda state: state["step"].share_memory_(),
    ],
)
def test_changes_to_a_step_count_are_noticed(change):
    twins = Twins(net(), mse, adam).train(*batch(), steps=2)
    for optimizer in twins.optimizers:
        for state in optimizer.state.values():
            change(state)
    twins.train(*batch(), steps=2)


def test_two_steps_may_share_an_optimizer():
    twins = Twins(net(), mse, adam)
    steps = [twins.step, train_step(twins.compiled, twins.optimizers[1], mse)]
    for turn in [0, 1, 1, 0, 1, 0]:
        twins.step = steps[turn]
        twins.train(*batch())


def test_a_group_added_later_is_trained():
    twins = Twins(net(), mse, lambda parameters: adam(list(parameters)[:2]))
    twins.step(*(data := batch()))
    eager_step(twins.eager, twins.optimizers[0], mse, *data)
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1})
    twins.train(*batch(), steps=2)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_train_and_eval_modes_each_compile_once(momentum):
    twins = Twins(nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, momentum=momentum)), mse)
    for training in (True, False, True, False):
        for model in twins.models:
            model.train(training)
        twins.train(*batch())
    assert twins.step.captures == 2


def test_channels_last_weights_are_trained_in_place():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)).to(memory_format=torch.channels_last)
    x = randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    Twins(model, lambda m, x: weighted(m(x)), partial(optim.SGD, lr=0.01, momentum=0.9)).train(x, steps=3)


def test_a_pending_eager_backward_sees_that_weights_changed():
    model, data = net(), batch()
    pending = mse(model, *data)
    train_step(model, sgd(model.parameters()), mse)(*data)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_nested_arguments_and_extra_results():
    Pair = namedtuple("Pair", "x y")

    @dataclass
    class Extra:
        weights: torch.Tensor
        power: int

    def loss(model, data, *, extra):
        x, y = data["pairs"][0]
        errors = (model(x) - y).abs() ** extra.power * extra.weights
        return errors.mean(), {"worst": errors.argmax(), "rows": len(x), "signs": [errors > 1]}

    model = net()
    step = train_step(model, sgd(model.parameters()), loss)
    for power, rows in [(1, 5), (2, 5), (2, 3), (2, 4)]:
        data, extra = {"pairs": [Pair(*batch(rows))]}, Extra(torch.rand(3), power)
        expected = loss(model, data, extra=extra)
        torch.testing.assert_close(step(data, extra=extra), expected)


def test_the_module_may_give_the_loss_itself():
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    x = randn(1, 4)
    expected = model(x)
    torch.testing.assert_close(train_step(model, sgd(model.parameters()))(x), expected)


def test_one_symbolic_capture_serves_other_sizes():
    model = holding(embed=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4, batch_first=True), place=randn(12, 4))

    def loss(m, ids):
        hidden = m.lstm(m.embed(ids[:, :-1]) + m.place[: ids.shape[1] - 1])[0]
        return F.cross_entropy(hidden.reshape(-1, 4) @ m.embed.weight.T, ids[:, 1:].flatten()) / ids.shape[0]

    twins = Twins(model, loss)
    for shape in [(2, 5), (3, 6), (4, 9), (7, 4), (2, 5)]:
        twins.train(torch.randint(9, shape))
    assert twins.step.captures == 2
    twins.train(torch.randint(9, (1, 5)))


def test_a_branch_on_a_size_is_captured_again():
    twins = Twins(net(), lambda m, x, y: mse(m, x, y) * (2 if x.shape[0] > 6 else 1))
    for rows in (2, 3, 5, 8, 9, 4):
        twins.train(*batch(rows))
    assert twins.step.captures == 3


def test_dropout_keeps_the_mean_and_follows_the_seed():
    def run():
        torch.manual_seed(1)
        model = holding(w=torch.ones(4000))
        step = train_step(
            model, optim.SGD(model.parameters(), lr=1), lambda m: (m.w * 0 + F.dropout(m.w, 0.25)).sum()
        )
        loss = step()
        first = 1 - model.w.detach()
        step()
        return loss, first, 1 - first - model.w.detach()

    loss, first, second = run()
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((first == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(loss, first.sum())
    assert not torch.allclose(first, second, atol=0.1)
    assert torch.equal(run()[2], second)


def test_evaluation_follows_training():
    model = nn.Sequential(net(), nn.Dropout(0.5)).eval()
    evaluate, step = eval_step(model), train_step(model, sgd(model.parameters()), mse)
    for rows in (5, 5, 7):
        x, y = batch(rows)
        step(x, y)
        torch.testing.assert_close(evaluate(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_float_types(dtype):
    model = net().to(dtype)
    x, y = (part.to(dtype) for part in batch())
    twin = copy.deepcopy(model)
    tolerance = {"rtol": 0.02, "atol": 0.01} if dtype == torch.bfloat16 else {}
    found = train_step(model, sgd(model.parameters()), mse)(x, y)
    torch.testing.assert_close(found, eager_step(twin, sgd(twin.parameters()), mse, x, y), **tolerance)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **tolerance)


def test_a_step_that_fails_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer, before = adam(model.parameters()), copy.deepcopy(model.state_dict())
    step = train_step(model, optimizer, lambda m, x, y: F.cross_entropy(m(x), y))
    with pytest.raises(anfora.Error, match=r"test_torch_step.py:\d+: label 7 at \[1\] is outside 0 to 2"):
        step(randn(2, 4), torch.tensor([0, 7]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_verify_and_explain_change_nothing():
    twins = Twins(nn.Sequential(net(), nn.BatchNorm1d(3)), mse, partial(optim.SGD, lr=0.1, momentum=0.5))
    for _ in range(2):
        assert twins.step.verify(*batch()) < 1e-3
        explanation = twins.step.explain(*batch())
        assert "0.0.weight" in explanation
        assert "Training step, on f32[" in explanation.html()
        twins.train(*batch())


def test_verify_takes_dropout_and_covers_several_updates():
    model = nn.Sequential(net(), nn.Dropout(0.5))
    step = train_step(model, adam(model.parameters()), mse, accumulate=2)
    data, state = batch(), torch.get_rng_state()
    assert step.verify(*data) < 1e-3 and torch.equal(torch.get_rng_state(), state)

    def loss(m, x, y):
        # Only the third update differs from eager PyTorch's.
        m.calls += 1
        value = mse(m, x, y)
        return value * (2 if m.calls == 3 and type(value) is torch.Tensor else 1)

    model.calls = 0
    with pytest.raises(anfora.Error, match="the loss of call 3 differs from eager"):
        train_step(model, sgd(model.parameters()), loss).verify(*data)
    assert model.calls == 0


def test_evaluation_goes_without_what_is_disabled():
    model, x = net(), randn(5, 4)
    fused, plain = eval_step(model), eval_step(model, disable=["fusion", "epilogues"])
    torch.testing.assert_close(plain(x), model(x))
    assert len(plain.explain(x).splitlines()) > len(fused.explain(x).splitlines())
    with pytest.raises(anfora.Error, match="fusion"):
        eval_step(model, disable=["fushion"])(x)


def test_other_threads_run_during_a_step():
    model, x = holding(w=torch.zeros(64, 64)), torch.ones(64, 64)
    step, ticks, is_done = train_step(model, sgd(model.parameters()), lambda m, x: (m.w @ x).sum()), [], False
    step(x)

    def watch(frame, event, function):
        if getattr(function, "__name__", "") == "run" and event in ("c_call", "c_return"):
            marks.append(len(ticks))

    def tick():
        while not is_done:
            ticks.append(time.sleep(1e-5))

    # Python itself now never takes the lock from this thread, so a tick within `run` shows its release.
    thread, marks, interval = threading.Thread(target=tick), [], sys.getswitchinterval()
    sys.setswitchinterval(1e3)
    thread.start()
    sys.setprofile(watch)
    try:
        ticked = any(step(x) is not None and marks[-1] > marks[-2] for _ in range(20_000))
    finally:
        is_done = True
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        thread.join()
    assert ticked


def test_threads_may_share_a_step():
    model = holding(w=torch.zeros(1))
    step = train_step(model, optim.SGD(model.parameters(), lr=1), lambda m: -m.w.sum())
    threads = [threading.Thread(target=lambda: [step() for _ in range(50)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert model.w.item() == 150


BOUND = """
import os, torch, anfora.torch
before = set(os.listdir("/proc/self/task"))
anfora.torch.compile(lambda x: x @ x)(torch.empty(512, 512))
print(max(len(os.sched_getaffinity(int(thread))) for thread in set(os.listdir("/proc/self/task")) - before))
"""


@pytest.mark.needs("Linux", "two cores")
def test_workers_are_not_bound_to_the_callers_core():
    environment = os.environ | {"OMP_PROC_BIND": "close", "OMP_NUM_THREADS": "2"}
    printed = subprocess.run(
        [sys.executable, "-c", BOUND], env=environment, check=True, capture_output=True
    ).stdout
    assert int(printed) == len(os.sched_getaffinity(0))
