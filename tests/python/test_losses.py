"""The loss fits the model's output and the target, and updates are PyTorch's."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from test_onnx_files import parsed, saved

import anfora
from anfora import optim

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(6, 4)).astype(np.float32), RNG.normal(size=(4, 3)).astype(np.float32)
LABELS = np.array([0, 2, 1, 1, -100, 2])
SHARES = RNG.dirichlet(np.ones(3), 6).astype(np.float32)


def dense(folder, ending="y = Identity(z)", rows="n", w=W):
    text = f"""
        main (float[{rows}, 4] x) => (float[{rows}, 3] y)
        <int64[3] deep = {{0, 3, 1}}, int64[2] flat = {{-1, 3}}> {{
          z = MatMul(x, w)  {ending}
        }}
    """
    return saved(parsed(text, w=w), folder)


def assert_trains_as_pytorch(model, loss, batch, expected_loss, **options):
    """`expected_loss` takes the weight, which is the model's only one, and then the batch."""
    (name,) = model.weights
    trainer = anfora.Trainer(model, loss, optim.SGD(lr=0.5), **options)
    w = torch.tensor(model.weights[name], requires_grad=True)
    for _ in range(3):
        expected = expected_loss(w, *map(torch.tensor, batch))
        assert trainer.step(*batch) == pytest.approx(expected.item(), rel=1e-5)
        w = (w - 0.5 * torch.autograd.grad(expected, w)[0]).detach().requires_grad_()
    np.testing.assert_allclose(model.weights[name], w.detach(), rtol=1e-4, atol=1e-5)
    return trainer


@pytest.mark.parametrize("target", [LABELS, SHARES, np.eye(3)[[0, 1, 2, 2, 1, 0]]])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(z)",
        "y = Softmax(z)",
        "y = LogSoftmax(z)",
        "d = Reshape(z, deep)  p = Softmax<axis = 1>(d)  y = Reshape(p, flat)",
    ],
)
def test_cross_entropy_is_taken_of_the_logits(ending, target, tmp_path):
    # Logits of this size round most probabilities to zero.
    path = dense(tmp_path, ending, w=60 * W)
    model = anfora.load(path)
    trainer = assert_trains_as_pytorch(
        model, "cross-entropy", (X, target), lambda w, x, y: F.cross_entropy(x @ w, y)
    )
    model.save(tmp_path / "trained.onnx")
    assert onnx.load(tmp_path / "trained.onnx").graph.node == onnx.load(path).graph.node
    answers = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, {"x": X})[0].argmax(1)
    truth = target if target.ndim == 1 else target.argmax(1)
    assert trainer.evaluate(X, target)[0].accuracy == pytest.approx((answers == truth)[truth >= 0].mean())


def test_a_final_sigmoid_is_applied_once(tmp_path):
    model = anfora.load(dense(tmp_path, "p = Sigmoid(z)  y = Reshape(p, flat)", w=20 * W))
    loss = F.binary_cross_entropy_with_logits
    assert_trains_as_pytorch(model, "binary-cross-entropy", (X, SHARES), lambda w, x, y: loss(x @ w, y))


@pytest.mark.parametrize("size", [3, 5])
def test_the_classes_of_a_convolution_come_before_its_pixels(size, tmp_path):
    text = "main (float[n, 2, h, v] x) => (float[n, 3, h, v] y) { y = Conv(x, w) }"
    model = anfora.load(saved(parsed(text, w=RNG.normal(size=(3, 2, 1, 1))), tmp_path))
    batch = (
        RNG.normal(size=(2, 2, size, size)).astype(np.float32),
        RNG.choice([0, 1, 2, -100], (2, size, size)),
    )
    assert_trains_as_pytorch(
        model, "cross-entropy", batch, lambda w, x, y: F.cross_entropy(F.conv2d(x, w), y)
    )


def test_a_class_axis_that_nothing_shows_must_be_named(tmp_path):
    (tmp_path / "m.anf").write_text("weight w: f32[3, 3] = normal(0, 1);  fn main(x: f32[n, 3, 3]) { x * w }")
    model, batch = anfora.load(tmp_path / "m.anf"), (np.float32(RNG.random((2, 3, 3))), RNG.choice(3, (2, 3)))
    with pytest.raises(anfora.Error, match=r"axis 1 or 2.*class_axis"):
        anfora.Trainer(model).step(*batch)
    assert_trains_as_pytorch(
        model, "cross-entropy", batch, lambda w, x, y: F.cross_entropy(x * w, y), class_axis=1
    )


@pytest.mark.parametrize("accumulate", [3, 5])
def test_accumulation_weighs_by_the_labels_that_count_and_can_end_early(accumulate, tmp_path):
    model = anfora.load(dense(tmp_path))
    trainer = anfora.Trainer(model, optimizer=optim.Adam(lr=0.1, eps=0.1), accumulate=accumulate)
    w = torch.tensor(W, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=0.1, eps=0.1)
    for _ in range(2):
        for rows in ([4], [0, 1, 2], [3, 4, 5]):
            trainer.step(X[rows], LABELS[rows])
            trainer.save(tmp_path / "step.anfora")
            trainer.restore(tmp_path / "step.anfora")
        trainer.flush()
        optimizer.zero_grad()
        F.cross_entropy(torch.tensor(X) @ w, torch.tensor(LABELS)).backward()
        optimizer.step()
        np.testing.assert_allclose(model.weights["w"], w.detach(), atol=1e-6)


@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (2, None), (1, 1e9)])
def test_a_gradient_that_is_not_finite_changes_nothing(accumulate, clip, tmp_path):
    (tmp_path / "m.anf").write_text("weight w: f32[2] = 1;  fn main(x: f32[2]) { sum(sqrt(w * x)) }")
    model = anfora.load(tmp_path / "m.anf")
    trainer = anfora.Trainer(model, "output", optim.SGD(lr=0.5), accumulate=accumulate, max_grad_norm=clip)
    with pytest.raises(anfora.Error, match=r"a gradient is not finite.*m\.anf:1"):
        trainer.step([0.0, 4.0])
    for _ in range(accumulate):
        trainer.step([1.0, 4.0])
    assert model.weights["w"].tolist() == [0.75, 0.5]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"accumulate": 2}])
def test_the_check_of_gradients_copies_no_weight_or_state(options, tmp_path):
    (tmp_path / "m.anf").write_text("""
        weight table: f32[9000, 64] = normal(0, 1);  weight a: f32[64, 512] = 0;  weight b: f32[512, 64] = 0;
        fn main(ids: i64[n]) { tanh(gather(table, ids) @ a) @ b }
    """)
    model = anfora.load(tmp_path / "m.anf")
    gradients = model.weights["a"].nbytes + model.weights["b"].nbytes
    assert anfora.Trainer(model, **options).peak_memory([1, 2], [3, 4]) < 2 * gradients


@pytest.mark.parametrize(("ours", "theirs"), [(optim.SGD, torch.optim.SGD), (optim.Adam, torch.optim.Adam)])
def test_half_precision_keeps_updates_that_are_too_small_for_it(ours, theirs, tmp_path):
    file = parsed("main (float16[n, 4] x) => (float16[n, 3] y) { y = MatMul(x, w) }")
    file.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(W), "w"))
    model, x = anfora.load(saved(file, tmp_path)), np.float16(X * [1, 1, 1, 0])
    trainer = anfora.Trainer(model, optimizer=ours(lr=2e-4))
    w = torch.tensor(np.float16(W)).float().requires_grad_()
    optimizer = theirs([w], lr=2e-4)
    for step in range(200):
        trainer.step(x, LABELS)
        if step == 100:
            trainer.save(tmp_path / "step.anfora")
            trainer = anfora.Trainer.load(tmp_path / "step.anfora")
        optimizer.zero_grad()
        F.cross_entropy(
            torch.tensor(x).float() @ (w + (w.half().float() - w).detach()), torch.tensor(LABELS)
        ).backward()
        optimizer.step()
    trainer.model.save(tmp_path / "trained.onnx", original=tmp_path / "model.onnx")
    written = onnx.numpy_helper.to_array(onnx.load(tmp_path / "trained.onnx").graph.initializer[0])
    assert abs(written - W).max() > 5e-3
    np.testing.assert_allclose(written, w.detach().half(), rtol=1e-3, strict=True)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_model_of_a_fixed_size_takes_real_batches(rows, tmp_path):
    model = anfora.load(dense(tmp_path, rows=rows))
    np.testing.assert_allclose(model.predict(X[:5])[0], X[:5] @ W, atol=1e-6)
    assert_trains_as_pytorch(model, "cross-entropy", (X, LABELS), lambda w, x, y: F.cross_entropy(x @ w, y))


def test_rows_that_depend_on_each_other_are_predicted_together(tmp_path):
    model, x = anfora.load(dense(tmp_path, "y = Softmax<axis = 0>(z)")), np.float32(RNG.normal(size=(70, 4)))
    for rows in (x, 0 * x):
        np.testing.assert_allclose(model.predict(rows)[0], torch.tensor(rows @ W).softmax(0), atol=1e-6)
    with pytest.raises(anfora.Error, match=r"must be f32\[4, 4\]"):
        anfora.load(dense(tmp_path, "y = Softmax<axis = 0>(z)", rows=4)).predict(x)
