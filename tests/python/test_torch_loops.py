"""Training loops as people write them, with Python that changes while they run."""

import copy
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_loops import STEPS, as_eager, batches, classify, net, sgd


@as_eager
def test_penalty_annealed_through_an_attribute(lib):
    model = net()
    step = lib.train_step(
        model, sgd(model), lambda m, x, y: classify(m, x, y) + m.beta * m(x).square().mean()
    )
    losses = []
    for at, batch in enumerate(batches()):
        model.beta = at / STEPS
        losses.append(step(*batch))
    return losses, model


@as_eager
def test_temperature_in_a_settings_object(lib):
    model, settings = net(), types.SimpleNamespace(loss={"temperature": 4.0})
    step = lib.train_step(
        model, sgd(model), lambda m, x, y: F.cross_entropy(m(x) / settings.loss["temperature"], y)
    )
    losses = []
    for batch in batches():
        losses.append(step(*batch))
        settings.loss["temperature"] *= 0.9
    return losses, model


@as_eager
def test_dropout_switched_off_later(lib):
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(1.0), nn.Linear(16, 3))
    step = lib.train_step(model, sgd(model), classify)
    losses = []
    for at, batch in enumerate(batches()):
        model[1].p = float(at < 3)
        losses.append(step(*batch))
    return losses, model


@as_eager
def test_counter_in_the_forward_pass(lib):
    model = net()
    model.calls = 0

    def loss(m, x, y):
        m.calls += 1
        return classify(m, x, y) * min(1.0, m.calls / 10)

    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches()], model, model.calls


@as_eager
def test_mixup_drawn_by_numpy(lib):
    def loss(m, x, y):
        share = float(np.random.beta(1.0, 1.0))
        logits = m(share * x + (1 - share) * x.flip(0))
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))

    model = net()
    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_layers_dropped_by_python(lib):
    model = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)])

    def loss(m, x, y):
        for layer in m[:2]:
            if random.random() < 0.5:
                x = x + layer(x).tanh()
        return F.cross_entropy(m[2](x), y)

    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_activations_kept_for_logging(lib):
    model, kept = net(), []
    model[1].register_forward_hook(lambda layer, inputs, output: kept.append(output.detach().mean()))

    def loss(m, x, y):
        m.last_logits = m(x)
        return F.cross_entropy(m.last_logits, y)

    step = lib.train_step(model, sgd(model), loss)
    for batch in batches():
        step(*batch)
    return kept, model.last_logits, model


@as_eager
def test_selection_by_label_of_any_size(lib):
    model = net()
    step = lib.train_step(model, sgd(model), lambda m, x, y: F.cross_entropy(m(x[y > 0]), y[y > 0]))
    return [step(*batch) for batch in batches(rows=200)], model


@as_eager
def test_hard_examples_chosen_by_their_loss(lib):
    def loss(m, x, y):
        each = F.cross_entropy(m(x), y, reduction="none")
        return each[each > each.mean()].mean()

    model = net()
    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches(rows=50)], model


@as_eager
def test_operator_that_only_pytorch_has(lib):
    model = net()

    def nuclear(m, x, y):
        return classify(m, x, y) + 0.1 * torch.linalg.svdvals(m[0].weight).sum()

    step = lib.train_step(model, sgd(model), nuclear)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_dropout_mask_replayed_from_its_seed(lib):
    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.get_rng_state()
            return F.dropout(x, 0.5)

        @staticmethod
        def backward(ctx, gradient):
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(ctx.state)
                return F.dropout(gradient, 0.5)

    model = nn.ParameterList([torch.ones(1000)])
    step = lib.train_step(
        model, torch.optim.SGD(model.parameters(), lr=1.0), lambda m: Replayed.apply(m[0]).square().sum() / 8
    )
    loss = step()
    # Whatever the mask, a kept weight falls to 0 and a dropped one stays at 1.
    model.requires_grad_(False)
    return float(2 * loss - (model[0] == 0).sum()), float((model[0] * (1 - model[0])).abs().max())


@as_eager
def test_step_wrapped_on_the_optimizer(lib):
    model = net()
    optimizer = sgd(model)
    inner = optimizer.step

    def clamped():
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        inner()

    optimizer.step = clamped
    step = lib.train_step(model, optimizer, classify)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_parameter_group_exchanged(lib):
    model = net()
    optimizer = torch.optim.SGD([{"params": model[0].bias}, {"params": model[0].weight}], lr=0.1)
    step, losses = lib.train_step(model, optimizer, classify), []
    for at, batch in enumerate(batches()):
        if at == 5:
            optimizer.param_groups.pop()
            optimizer.add_param_group({"params": model[2].weight, "lr": 0.3})
        losses.append(step(*batch))
    return losses, model


@as_eager
def test_floor_that_is_a_subnormal_number(lib):
    model = net()

    def far(m, x, y):
        return F.nll_loss((m(x) - 200 * F.one_hot(y * (y > 1), 3)).softmax(1).clamp_min(1e-38).log(), y)

    step = lib.train_step(model, sgd(model), far)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_whole_step_with_clipping_and_an_average(lib):
    model = net()
    optimizer, average = torch.optim.AdamW(model.parameters(), lr=0.01), copy.deepcopy(model)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)

    def step(x, y):
        optimizer.zero_grad()
        loss = classify(model, x, y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        return {"loss": loss, "norm": norm}

    step, seen = lib.compile(step, strict=True), []
    for batch in batches():
        seen.append((step(*batch), model[0].weight.grad.clone()))
        schedule.step()
    return seen, model, average


class SoftSign(torch.optim.Optimizer):
    """An optimizer of the user's own, with a Python counter and state made at the first step."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(count=0, mean=torch.zeros_like(p))
                state["count"] += 1
                state["mean"].lerp_(p.grad, 0.2)
                p.add_((10 * state["mean"]).tanh(), alpha=-group["lr"] / state["count"] ** 0.5)


@as_eager
def test_optimizer_of_ones_own(lib):
    model = net()
    step = lib.train_step(model, SoftSign(model.parameters(), 0.05), classify, strict=True)
    return [step(*batch) for batch in batches()], model


@as_eager
def test_two_networks_and_two_optimizers(lib):
    maker, critic = net(outputs=6), net(outputs=1)
    for_maker, for_critic = sgd(maker), torch.optim.Adam(critic.parameters(), lr=0.01, betas=(0.5, 0.99))

    def step(real, noise):
        made = maker(noise)
        for_critic.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(made.detach())).mean().backward()
        for_critic.step()
        for_maker.zero_grad()
        loss = F.softplus(-critic(made)).mean()
        loss.backward()
        for_maker.step()
        return loss

    step = lib.compile(step, strict=True)
    return [step(x + 1, torch.randn(8, 6)) for x, _ in batches()], maker, critic


@as_eager
def test_accumulation_by_a_python_counter(lib):
    model = net()
    optimizer = sgd(model)

    def step(at, x, y):
        loss = classify(model, x, y) / 3
        loss.backward()
        if at % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    step = lib.compile(step, strict=True)
    return [step(at, *batch) for at, batch in enumerate(batches())], model, model[0].bias.grad


@as_eager
def test_update_skipped_on_a_spike(lib):
    model, history = net(), []
    optimizer = sgd(model)

    def step(x, y):
        optimizer.zero_grad()
        loss = classify(model, x, y)
        history.append(loss.item())
        if history[-1] < 1.1:
            loss.backward()
            optimizer.step()

    step = lib.compile(step)
    for batch in batches():
        step(*batch)
    return history, model


@as_eager
def test_module_inside_a_loop_of_ones_own(lib):
    model = nn.Sequential(net(outputs=8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    optimizer, compiled, norms = sgd(model), lib.compile(model, strict=True), []
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    for x, y in batches():
        optimizer.zero_grad()
        first, second = compiled(x), compiled(x.flip(1))
        (F.cross_entropy(first, y) + F.mse_loss(first, second)).backward()
        norms.append(model[2].bias.grad.norm())
        optimizer.step()
    return norms, model


@pytest.mark.parametrize("affine", [False, True])
@as_eager
def test_an_instance_norm_tracks_its_statistics_and_then_uses_them(lib, affine):
    norm = nn.InstanceNorm2d(4, momentum=0.3, affine=affine, track_running_stats=True)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), norm)
    step = lib.train_step(model, sgd(model), lambda model, x: model(x).sin().mean(), strict=True)
    losses = [step(torch.randn(3, 2, 6, 7)) for _ in range(4)]
    model.eval()
    return losses, step(torch.randn(3, 2, 6, 7)), model


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("foreach", [False, True])
@as_eager
def test_nesterovs_step_leaves_in_the_gradients_what_pytorchs_does(lib, foreach, decay):
    model, seen = net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, 0, decay, nesterov=True, foreach=foreach)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)

    @lib.compile
    def step(x, y):
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.step()

    for batch in batches():
        step(*batch)
        seen.append([p.grad.clone() for p in model.parameters()])
        scheduler.step()
        optimizer.param_groups[0]["foreach"] ^= len(seen) == STEPS - 2
    return seen, model
