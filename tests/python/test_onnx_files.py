"""What import makes of a file's inputs, constants, functions and faults, and what write-back keeps."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import anfora

RNG = np.random.default_rng(0)


def parsed(text, opset=18, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array, np.float32), name))
    return model


def saved(model, folder, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def dense():
    text = "main (float[n, 4] x) => (float[n, 3] y) { [product] h = MatMul(x, w)  y = Add(h, b) }"
    return parsed(text, w=RNG.normal(size=(4, 3)), b=RNG.normal(size=3))


def saved_apart(folder):
    return saved(dense(), folder, save_as_external_data=True, location="data", size_threshold=0)


def assert_runs_like_onnxruntime(path, **inputs):
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    for ours, theirs in zip(anfora.load(path)(**inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_has_the_meaning_of_its_opset(opset, tmp_path):
    model = parsed("main (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", opset)
    assert_runs_like_onnxruntime(saved(model, tmp_path), x=RNG.normal(size=(2, 3, 4)).astype(np.float32))


def test_unnamed_axes_are_independent_and_named_ones_must_agree(tmp_path):
    text = "main (float[?, n] a, float[?, n] b) => (float[?, n] y) { y = Concat<axis = 0>(a, b) }"
    model = anfora.load(saved(parsed(text), tmp_path))
    assert model(np.ones((1, 2)), np.ones((3, 2)))[0].shape == (4, 2)
    with pytest.raises(anfora.Error, match=r"\[1, 2\].*\[1, 5\]"):
        model(np.ones((1, 2)), np.ones((1, 5)))


def test_functions_branches_and_loops_train(tmp_path):
    text = """
        main (float[n, 3] x) => (float[n, 3] y) {
          rounds = Constant<value_int = 3>()
          h = Loop(rounds, "", x) <
            body = step (int64 i, bool go, float[n, 3] now) => (bool on, float[n, 3] next) {
            on = Identity(go)
            next = local.Layer<slope = 0.3>(now, w)
          }>
          total = ReduceSum<keepdims = 0>(x)
          zero = Constant<value_float = 0.0>()
          is_positive = Greater(total, zero)
          y = If(is_positive) <
            then_branch = yes () => (float[n, 3] a) { a = Tanh(h) },
            else_branch = no () => (float[n, 3] b) { b = Neg(h) }>
        }
        <domain: "local", opset_import: ["": 18]>
        Layer <slope> (x, w) => (y) { p = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(p) }
    """
    path, x = saved(parsed(text, w=RNG.normal(size=(3, 3))), tmp_path), RNG.random((2, 3), np.float32)
    for sign, last in ((1, torch.tanh), (-1, torch.neg)):
        assert_runs_like_onnxruntime(path, x=x * sign)
        model = anfora.load(path)
        w, h = torch.tensor(model.weights["w"], requires_grad=True), torch.tensor(x * sign)
        for _ in range(3):
            h = torch.nn.functional.leaky_relu(h @ w, 0.3)
        last(h).mean().backward()
        anfora.Trainer(model, "output", anfora.optim.SGD(lr=1)).step(x * sign)
        np.testing.assert_allclose(model.weights["w"], (w - w.grad).detach(), rtol=1e-5, atol=1e-6)


def test_constants_are_not_weights(tmp_path):
    text = """
        main (float[n, 3] x) => (float[n, 3] y) {
          centered = Sub(x, mean)  scaled = Mul(centered, scale)  turned = Transpose(w)
          product = MatMul(scaled, turned)  shifted = Add(product, shift)  gained = Mul(shifted, gain)
          hidden = Add(gained, mask)  kept = Mul(hidden, keep)  y = Clip(kept, low)
        }
    """
    constants = {"mean": [1, 2, 3], "scale": 0.5, "mask": [0, 0, -1e9], "keep": [1, 0, 1], "low": [-5]}
    model = parsed(text, w=np.eye(3), shift=[0, 0, 0], gain=[1, 1, 1], **constants)
    assert set(anfora.load(saved(model, tmp_path)).weights) == {"w", "shift", "gain"}


def test_running_statistics_move_but_get_no_gradient(tmp_path):
    text = """
        main (float[n, 2] x) => (float[n, 2] y) {
          y, m, v = BatchNormalization<training_mode = 1, momentum = 0.75>(x, gamma, beta, mean, var)
        }
    """
    model = anfora.load(saved(parsed(text, gamma=[1, 1], beta=[0, 0], mean=[0, 0], var=[1, 1]), tmp_path))
    anfora.Trainer(model, "output", anfora.optim.SGD(lr=1)).step([[1.0, 2.0], [3.0, 10.0]])
    assert model.weights["mean"].tolist() == [0.5, 1.5]
    assert model.weights["var"].tolist() == [1, 4.75]
    assert model.weights["beta"].tolist() == [-0.5, -0.5]


def test_random_operators_draw_afresh_from_the_seed(tmp_path):
    text = """
        main (float[n] x) => (float[n] dropped, float[n] normal, float[n] uniform) {
          ratio = Constant<value_float = 0.25>()  training = Constant<value = bool {1}>()
          dropped = Dropout(x, ratio, training)
          normal = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
          uniform = RandomUniformLike<low = 2.0, high = 4.0>(x)
        }
    """
    path, x = saved(parsed(text), tmp_path), np.ones(20_000, np.float32)
    model = anfora.load(path)
    dropped, normal, uniform = model(x)
    moments = [
        (dropped == 0).mean(),
        dropped.mean(),
        normal.mean(),
        normal.std(),
        uniform.min(),
        uniform.max(),
    ]
    assert moments == pytest.approx([0.25, 1, 1, 2, 2, 4], abs=0.05)
    assert (model(x)[0] != dropped).any()
    assert (anfora.load(path)(x)[0] == dropped).all()
    assert (anfora.load(path, seed=1)(x)[0] != dropped).any()
    model.save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()


def test_write_back_changes_only_the_weights(tmp_path):
    original = dense()
    original.doc_string = original.graph.initializer[0].doc_string = original.graph.node[0].doc_string = (
        "kept"
    )
    onnx.helper.set_model_props(original, {"author": "kept"})
    field_from_the_future = b"\xfa\x3f\x03new"
    original.MergeFromString(field_from_the_future)
    model = anfora.load(saved(original, tmp_path))
    model.weights["w"] = np.ones((4, 3))
    model.save(tmp_path / "model.onnx")

    original.graph.initializer[0].raw_data = np.ones((4, 3), np.float32).tobytes()
    assert onnx.load(tmp_path / "model.onnx").SerializeToString() == original.SerializeToString()
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_external_data_is_read_and_written_back(tmp_path):
    path, x = saved_apart(tmp_path / "source"), RNG.random((2, 4), np.float32)
    assert_runs_like_onnxruntime(path, x=x)
    model = anfora.load(path)
    model.weights["b"] = [1, 2, 3]
    model.save(tmp_path / "new.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "new.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ model.weights["w"] + [1, 2, 3], rtol=1e-5, atol=1e-6)


def test_external_data_stays_in_the_folder_of_the_model(tmp_path):
    path, links = saved_apart(tmp_path / "blobs"), tmp_path / "snapshot"
    links.mkdir()
    for name in ("model.onnx", "data"):
        (links / name).symlink_to(f"../blobs/{name}")
    assert set(anfora.load(links / "model.onnx").weights) == {"w", "b"}

    (links / "model.onnx").unlink()
    model = onnx.load(path, load_external_data=False)
    for location in ("data", "../blobs/data", str(tmp_path / "blobs/data")):
        model.graph.initializer[0].external_data[0].value = location
        (links / "model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(anfora.Error, match=r"tensor `w`: .* is outside the model's folder"):
            anfora.load(links / "model.onnx")

    (tmp_path / "blobs/data").write_bytes(b"short")
    with pytest.raises(anfora.Error, match=r"tensor `w`: .* is it truncated"):
        anfora.load(path)


def test_one_message_lists_every_unsupported_operator(tmp_path):
    text = "main (float[2] x) => (float[2] y) { [one] a = Det(x)  b = Det(a)  [two] y = local.Magic(b) }"
    with pytest.raises(anfora.Error) as caught:
        anfora.load(saved(parsed(text), tmp_path))
    assert str(caught.value).splitlines() == [
        f"{tmp_path}/model.onnx: these operators are not supported:",
        "  Det, in node `one` and 1 more",
        "  local.Magic, in node `two`",
    ]


def test_one_message_lists_every_kind_of_blocker(tmp_path):
    text = """
        main (float[2, 3] x, string[2] words) => (float[2, 3] y) <float8e5m2[1] tiny = {1}> {
          [one] a = local.Magic(x, words, tiny)  [two] b = Relu<cap = 6.0>(a)  [three] c = Relu<cap = 6.0>(b)
          [four] d = Gelu<approximate = "cubic">(c)  [doubtful] e = MatMul(d, x)  [five] y = MatMul(x, x)
        }
    """
    with pytest.raises(anfora.Error) as caught:
        anfora.load(saved(parsed(text), tmp_path))
    *lines, last = str(caught.value).splitlines()
    assert lines[1:] == [
        "  local.Magic, in node `one`",
        "these parts cannot be imported:",
        "  input `words`: the element type string is not supported",
        "  tensor `tiny`: element type 19 is not supported",
        "  node `two` (Relu) and 1 more: its attribute `cap` is not supported",
        "  node `four` (Gelu): `approximate` cannot be `cubic`",
    ]
    assert last.startswith("  node `five` (MatMul): ")


@pytest.mark.parametrize(("callee", "complaint"), [(0, "calls itself"), (1, "more than 5000000 nodes")])
def test_functions_that_grow_without_bound_are_refused(callee, complaint, tmp_path):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    text = "main (float[2] x) => (float[2] y) { y = local.F0(x) }"
    for at in range(40):
        text += f"{header} F{at} (x) => (y) {{ h = local.F{at + callee}(x)  y = local.F{at + callee}(h) }}"
    with pytest.raises(anfora.Error, match=complaint):
        anfora.load(saved(parsed(text + header + "F40 (x) => (y) { y = Neg(x) }"), tmp_path))


def test_an_unknown_attribute_is_refused(tmp_path):
    model = parsed("main (float[2] x) => (float[2] y) { [act] y = Relu<cap = 6.0>(x) }")
    with pytest.raises(anfora.Error, match=r"node `act` \(Relu\): its attribute `cap` is not supported"):
        anfora.load(saved(model, tmp_path))


def test_every_truncation_is_an_error_that_names_the_file(tmp_path):
    whole, path = dense().SerializeToString(), tmp_path / "cut.onnx"
    unused_opset = len(onnx.helper.make_opsetid("local", 1).SerializeToString()) + 2
    for length in range(len(whole) - unused_opset):
        path.write_bytes(whole[:length])
        with pytest.raises(anfora.Error, match=r"cut\.onnx: it is truncated"):
            anfora.load(path)
