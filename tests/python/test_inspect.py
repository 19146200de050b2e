"""Rules, verification and the report, from Python."""

import numpy as np
import pytest

import anfora

MODEL = "weight w: f32[3, 2] = normal(0, 1); fn main(x: f32[n, 3]) { tanh(x @ w) }"
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
LABELS = np.array([0, 1, 1, 0])


def load(tmp_path, rules):
    (tmp_path / "model.anf").write_text(MODEL)
    (tmp_path / "my.rules").write_text(rules)
    return anfora.load(tmp_path / "model.anf", rules=tmp_path / "my.rules")


def test_a_sound_rule_verifies_and_no_weight_changes(tmp_path):
    model = load(tmp_path, "rule by_sigmoid(x) { tanh(x) => sigmoid(x * 2) * 2 - 1 }")
    trainer, before = anfora.Trainer(model), model.weights["w"]
    assert "holds" in anfora.verify_rules(tmp_path / "my.rules")
    assert "3 compiled steps agree" in trainer.verify(X, LABELS)
    assert "by_sigmoid" in trainer.explain(X, LABELS)
    np.testing.assert_array_equal(model.weights["w"], before)


def test_an_unsound_rule_is_applied_and_blamed(tmp_path):
    model = load(tmp_path, "rule wrong(x) { tanh(x) => sin(x) }")
    np.testing.assert_allclose(model(X)[0], np.sin(X @ model.weights["w"]), atol=1e-5)
    with pytest.raises(anfora.Error, match="is unsound"):
        anfora.verify_rules(tmp_path / "my.rules")
    with pytest.raises(anfora.Error, match="fired: wrong"):
        model.verify(X)
    with pytest.raises(anfora.Error, match="fired: wrong"):
        anfora.Trainer(model).verify(X, LABELS)
