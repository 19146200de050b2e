"""Training a model file with `precision="bf16"`, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anfora
from anfora import optim

MODEL = """
weight a: f32[64, 48] = normal(0, 0.2);
weight b: f32[48, 10] = normal(0, 0.2);
fn main(x: f32[batch, 64]) { tanh(x @ a) @ b }
"""
RANDOM = np.random.default_rng(0)
BATCH = RANDOM.standard_normal((512, 64), np.float32), RANDOM.integers(10, size=512)


def load(tmp_path, text=MODEL):
    (tmp_path / "model.anf").write_text(text)
    return anfora.load(tmp_path / "model.anf")


def test_an_update_is_as_accurate_as_autocasts(tmp_path):
    def update(dtype):
        a, b = (torch.tensor(start[name], requires_grad=True) for name in "ab")
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            F.cross_entropy((torch.tensor(BATCH[0]) @ a).tanh() @ b, torch.tensor(BATCH[1])).backward()
        return a.grad.numpy()

    model = load(tmp_path)
    start = {name: np.array(model.weights[name]) for name in "ab"}
    trainer = anfora.Trainer(model, optimizer=optim.SGD(lr=1), precision="bf16")
    trainer.verify(*(part[:8] for part in BATCH))
    trainer.step(*BATCH)
    assert model.weights["a"].dtype == np.float32
    ours, theirs = (
        np.linalg.norm(x - update("f32")) for x in (start["a"] - model.weights["a"], update("bf16"))
    )
    assert theirs / 10 < ours <= theirs


def test_a_saved_trainer_keeps_its_precision(tmp_path):
    trainer = anfora.Trainer(load(tmp_path), precision="bf16")
    trainer.save(tmp_path / "step.anfora")
    single = anfora.Trainer(load(tmp_path))
    assert (
        anfora.Trainer.load(tmp_path / "step.anfora").step(*BATCH)
        == trainer.step(*BATCH)
        != single.step(*BATCH)
    )
    with pytest.raises(anfora.Error, match="the precision bf16, and not f32"):
        single.restore(tmp_path / "step.anfora")


def test_angles_of_positions_stay_exact(tmp_path):
    text = "weight w: f32[1, 4] = 1; fn main(positions: f32[batch, 1]) { mean(sin(positions @ w)) }"
    positions = np.arange(1000, 1100, dtype=np.float32)[:, None]
    loss = anfora.Trainer(load(tmp_path, text), "output", precision="bf16").step(positions)
    assert loss == pytest.approx(np.sin(positions.astype(float)).mean(), abs=1e-6)


def test_another_precision_is_refused(tmp_path):
    with pytest.raises(anfora.Error, match="must be f32 or bf16, but is `f16`"):
        anfora.Trainer(load(tmp_path), precision="f16")


def test_a_recurrent_layer_multiplies_in_bf16(tmp_path):
    text = """
    weight w: f32[32, 32] = normal(0, 0.1);
    fn main(x: f32[6, 8, 32], h: f32[8, 32]) { mean(recurrent(x, w, h, cell="tanh")[1]) }
    """
    model, x, h = (
        load(tmp_path, text),
        *(RANDOM.standard_normal(s, np.float32) for s in [(6, 8, 32), (8, 32)]),
    )
    w, state, total = torch.tensor(model.weights["w"], requires_grad=True), torch.tensor(h), 0
    for item in torch.tensor(x):
        total += (state := (item + state @ w.T).tanh()).mean() / len(x)
    total.backward()
    anfora.Trainer(model, "output", optim.SGD(lr=1), precision="bf16").step(x, h)
    error = (w.detach() - torch.tensor(model.weights["w"]) - w.grad).norm() / w.grad.norm()
    assert 1e-4 < error < 2**-7
