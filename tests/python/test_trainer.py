"""The Python interface, with PyTorch as the source of expected values."""

import inspect
import re
from ast import literal_eval
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anfora
from anfora import optim

MLP = """
weight w1: f32[5, 8] = normal(0, 0.5);
weight b1: f32[8] = uniform(-0.1, 0.1);
weight w2: f32[8, 3] = normal(0, 0.5);
weight unused: f32[2] = 1;
fn main(x: f32[n, 5]) -> (y) { tanh(x @ w1 + b1) @ w2 }
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "mlp.anf").write_text(MLP)
    return anfora.load(tmp_path / "mlp.anf", seed=3)


def check_against_torch(model, trainer, make_optimizer, loss_of, draw_target, clip=None):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in model.weights.items()}
    optimizer = make_optimizer(weights.values())
    torch.manual_seed(0)
    for rows in [6, 6, 1, 6, 4]:
        x, target = torch.randn(rows, 5), draw_target(rows)
        optimizer.zero_grad()
        loss = loss_of(torch.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"], *target)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        optimizer.step()
        assert trainer.step(x.numpy(), *(t.numpy() for t in target)) == pytest.approx(loss.item(), abs=1e-5)
        trainer.optimizer.lr *= 0.8
        optimizer.param_groups[0]["lr"] *= 0.8
    for name, weight in weights.items():
        np.testing.assert_allclose(model.weights[name], weight.detach(), atol=1e-5, err_msg=name)


def labels(rows):
    return (torch.randint(3, (rows,)),)


@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (optim.SGD, torch.optim.SGD, {"weight_decay": 0.1}),
        (optim.SGD, torch.optim.SGD, {"momentum": 0.5}),
        (optim.Momentum, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adam, torch.optim.Adam, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
        (optim.AdamW, torch.optim.AdamW, {}),
        (optim.Adagrad, torch.optim.Adagrad, {"eps": 1e-3}),
        (optim.SGD, torch.optim.SGD, {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
        (optim.Momentum, torch.optim.SGD, {"momentum": 0.0, "dampening": 0.3}),
        (optim.AdamW, torch.optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.5), "weight_decay": 0.2}),
        (optim.Adagrad, torch.optim.Adagrad, {"eps": 1e-3, "lr_decay": 0.5}),
        (partial(optim.RMSProp, pytorch=True, rho=0.99), torch.optim.RMSprop, {"eps": 0.1, "centered": True}),
    ],
)
def test_optimizers_match_torch(model, ours, theirs, settings, clip):
    trainer = anfora.Trainer(model, "cross-entropy", ours(lr=0.05, **settings), max_grad_norm=clip)
    check_against_torch(
        model, trainer, lambda p: theirs(p, lr=0.05, **settings), F.cross_entropy, labels, clip
    )


@pytest.mark.parametrize("name", sorted(set(optim.__all__) - {"Optimizer", "Schedule"}))
def test_the_manual_has_each_optimizer_with_its_defaults(name):
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text()
    (row,) = [cells[2] for line in manual.splitlines() if f"`{name}`" in (cells := f"{line}|".split("|"))[1]]
    documented = {key: literal_eval(value) for key, value in re.findall(r"`(\w+)=([^`]+)`", row)}
    defaults = {key: p.default for key, p in inspect.signature(getattr(optim, name)).parameters.items()}
    common = {"maximize": False, "weight_decay": 0.01 * (name == "AdamW")}
    assert defaults == documented | common | ({"momentum": 0.9} if name == "Momentum" else {})


@pytest.mark.parametrize(
    ("name", "loss_of", "targets"),
    [
        ("binary-cross-entropy", F.binary_cross_entropy_with_logits, 1),
        ("mse", F.mse_loss, 1),
        ("l1", F.l1_loss, 1),
        ("output", torch.mean, 0),
    ],
)
def test_losses_match_torch(model, name, loss_of, targets):
    trainer = anfora.Trainer(model, name, optim.SGD(lr=0.1))
    sgd = lambda p: torch.optim.SGD(p, lr=0.1)  # noqa: E731
    check_against_torch(model, trainer, sgd, loss_of, lambda rows: [torch.rand(rows, 3)] * targets)


def test_inputs_come_by_name_and_in_any_layout_or_type(model):
    x = np.arange(40).reshape(5, 8).T[::2] / 40
    w = model.weights
    (y,) = model(x=x)
    np.testing.assert_allclose(y, np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"], atol=1e-6)
    assert y.dtype == np.float32
    assert model(np.zeros((0, 5), np.uint8))[0].shape == (0, 3)
    assert model.inputs == (("x", "f32", ("n", 5)),)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), r"expected 1 arrays \(x\)"),
        (lambda m: m(z=np.zeros((1, 5))), "but got 0 by position, z"),
        (lambda m: m(np.zeros((2, 4))), r"input `x` must be f32\[n, 5\].*but is f32\[2, 4\]"),
        (lambda m: m([["a"] * 5]), "`x` has elements of type"),
        (lambda m: m.weights.__setitem__("b1", np.zeros(3)), r"weight `b1` is f32\[8\]"),
        (lambda m: anfora.Trainer(m, "hinge"), "there is no loss `hinge`"),
        (lambda m: anfora.Trainer(m, "mse", optim.Adam(lr=-1)), "`lr` must be 0 or more"),
        (lambda m: anfora.Trainer(m).step(np.zeros((2, 5)), [0, 3]), r"label 3 at \[1\]"),
        (lambda m: anfora.Trainer(m).step(np.full((1, 5), np.nan), [0]), "not finite"),
        (lambda m: anfora.load("absent.anf"), "absent.anf"),
    ],
)
def test_bad_calls_name_the_cause_and_change_nothing(model, call, message):
    before = dict(model.weights)
    with pytest.raises(anfora.Error, match=message):
        call(model)
    np.testing.assert_equal(dict(model.weights), before)


def test_weights_are_saved_and_loaded(model, tmp_path):
    model.weights["b1"] = np.arange(8)
    with pytest.raises(ValueError, match="read-only"):
        model.weights["b1"][0] = 5
    model.save(tmp_path / "whole.anf")
    model.save(tmp_path / "weights.safetensors")
    other = anfora.load(tmp_path / "mlp.anf", seed=4)
    assert not np.array_equal(other.weights["w1"], model.weights["w1"])
    other.load_weights(tmp_path / "weights.safetensors")
    np.testing.assert_equal(dict(other.weights), dict(model.weights))
    np.testing.assert_equal(dict(anfora.load(tmp_path / "whole.anf").weights), dict(model.weights))
