"""With default settings, the command loses no file, and a model keeps the meaning of its data."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from test_cli import anfora, in_a_new_folder, metrics  # noqa: F401
from test_onnx_files import parsed

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(232, 4)).astype(np.float32), RNG.normal(0, 0.3, (4, 3)).astype(np.float32)
LABELS = X[:, :3].argmax(1)
KINDS = np.array(["ash", "elm", "oak"])[LABELS]
HEAD = "weight v: f32[3, 3] = normal(0, 0.3);  fn main(y) -> (logits) { tanh(y) @ v }"


def dense(path="m.onnx", ending="y = Identity(z)", w=W, **options):
    text = f"""
        main (float[n, 4] x) => (float[n, {w.shape[1]}] y) {{
          z = MatMul(x, w)  {ending}
        }}
    """
    onnx.save(parsed(text, w=w), path, **options)


def table(path, header, *columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *zip(*columns, strict=True)])


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def in_onnxruntime(path, x=X):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "name",
    [
        "model.onnx",
        "weights.safetensors",
        "checkpoint.safetensors",
        "metrics.jsonl",
        "classes.json",
        "loss.svg",
    ],
)
def test_a_file_that_no_run_wrote_is_never_replaced(name):
    dense()
    table("d.csv", "a,b,c,d,label", *X.T, KINDS)
    Path("run").mkdir()
    shutil.copy("m.onnx", Path("run", name))
    before = contents("run")
    said = anfora("train m.onnx --data d.csv --out run --overwrite", code=1)
    assert f"run/{name}: no run here has written it" in said
    assert contents("run") == before


def test_an_input_is_never_replaced():
    dense()
    np.savez("d.npz", x=X, y=LABELS)
    Path("h.anf").write_text(HEAD)
    anfora("train m.onnx --data d.npz --out run")
    dense("apart.onnx", save_as_external_data=True, location="data.safetensors", size_threshold=0)
    before, data = contents("run"), Path("data.safetensors").read_bytes()
    for command in (
        "train run/model.onnx --head h.anf --data d.npz --out run --overwrite",
        "train m.onnx --weights run/weights.safetensors --data d.npz --out run/../run --overwrite",
        "export run/checkpoint.safetensors --original run/model.onnx --out run/model.onnx",
        "export apart.onnx --out data.safetensors",
        "run m.onnx --inputs d.npz --target y --outputs d.npz",
    ):
        assert "it is an input" in anfora(command, code=1)
    assert (contents("run"), Path("data.safetensors").read_bytes()) == (before, data)

    table("mine.csv", "a,b", [1], [2])
    assert "would be lost" in anfora("run m.onnx --inputs d.npz --target y --outputs mine.csv", code=1)


@pytest.mark.parametrize(
    ("ending", "target", "loss"),
    [
        ("y = Softmax(z)", LABELS, F.cross_entropy),
        ("y = Identity(z)", np.eye(3)[LABELS], F.cross_entropy),
        ("y = Identity(z)", RNG.dirichlet(np.ones(3), len(X)), F.cross_entropy),
        ("y = Sigmoid(z)", np.float32(X[:, :3] > 0), F.binary_cross_entropy_with_logits),
        ("y = Identity(z)", X[:, :3], F.mse_loss),
    ],
)
def test_the_loss_is_chosen_and_the_last_batches_of_an_accumulation_count(ending, target, loss):
    dense(ending=ending)
    np.savez("d.npz", x=X, y=target)
    anfora("train m.onnx --data d.npz --optimizer sgd --lr 0.5 --batch-size 116 --accumulate 3 --out run")
    w = torch.tensor(W, requires_grad=True)
    loss(torch.tensor(X) @ w, torch.tensor(target)).backward()
    dense("expected.onnx", ending, (w - 0.5 * w.grad).detach().numpy())
    anfora("export run/checkpoint.safetensors --original m.onnx --out exported.onnx")
    for path in ("run/model.onnx", "exported.onnx"):
        np.testing.assert_allclose(in_onnxruntime(path), in_onnxruntime("expected.onnx"), atol=1e-5)


@pytest.mark.parametrize("form", ["step.anfora", "first/checkpoint.safetensors", "first/model.onnx"])
def test_classes_and_columns_travel_inside_a_model(form):
    dense()
    table("all.csv", "a,b,c,d,kind", *X.T, KINDS)
    table("some.csv", "kind,d,c,b,a", KINDS[LABELS > 0], *X[LABELS > 0].T[::-1])
    anfora("train m.onnx --data all.csv --lr 0.1 --epochs 10 --out first")
    anfora("export first/checkpoint.safetensors --out step.anfora")
    Path("elsewhere").mkdir()
    shipped = shutil.copy(form, "elsewhere")
    anfora("train", shipped, "--data some.csv --batch-size 232 --out run")
    logits = torch.tensor(in_onnxruntime("first/model.onnx", X[LABELS > 0]))
    assert metrics()[0]["loss"] == pytest.approx(
        F.cross_entropy(logits, torch.tensor(LABELS[LABELS > 0])).item(), 1e-5
    )
    assert json.loads(Path("run/classes.json").read_text()) == ["ash", "elm", "oak"]

    anfora("run", shipped, "--inputs some.csv --outputs p.csv")
    rows = rows_of("p.csv")
    assert [row["prediction"] for row in rows] == [["ash", "elm", "oak"][at] for at in logits.argmax(1)]
    np.testing.assert_allclose(
        [float(row["probability_oak"]) for row in rows], logits.softmax(1)[:, 2], atol=2e-6
    )


def test_a_new_class_follows_the_known_ones_and_a_layout_beside_a_model_is_read():
    dense()
    layout = {"anfora_layout": 1, "columns": [*"abcd", "label"], "has_header": True, "features": [*"abcd"]}
    Path("layout.json").write_text(json.dumps(layout | {"classes": ["oak", "elm"], "images": None}))
    table("d.csv", "d,c,b,a,label", *X.T[::-1], KINDS)
    anfora("train m.onnx --data d.csv --batch-size 232 --out run")
    assert json.loads(Path("run/classes.json").read_text()) == ["oak", "elm", "ash"]
    assert metrics()[0]["loss"] == pytest.approx(
        F.cross_entropy(torch.tensor(X @ W), torch.tensor(2 - LABELS)).item(), 1e-5
    )


def test_a_checkpoint_gives_the_best_weights_and_resumes_from_the_last():
    dense()
    np.savez("noisy.npz", x=X[:12], y=np.where(np.arange(12) % 4, LABELS[:12], (LABELS[:12] + 1) % 3))
    np.savez("clean.npz", x=X[12:], y=LABELS[12:])
    train = "train m.onnx --data noisy.npz --validation clean.npz --lr 0.2 --keep-best"
    anfora(train, "--epochs 60 --out run")
    losses = [line["validation_loss"] for line in metrics()]
    assert min(losses) < 0.98 * losses[-1]
    anfora("export run/checkpoint.safetensors --original m.onnx --out best.onnx")
    anfora("run run/checkpoint.safetensors --inputs clean.npz --target y --outputs o.npz")
    for logits in (in_onnxruntime("best.onnx", X[12:]), np.load("o.npz")["y"]):
        assert F.cross_entropy(torch.tensor(logits), torch.tensor(LABELS[12:])) == pytest.approx(
            min(losses), 1e-5
        )
    anfora(train, "--epochs 65 --out run --resume")
    anfora(train, "--epochs 65 --out unbroken")
    assert metrics() == metrics("unbroken")


def test_predictions_are_made_in_evaluation_mode():
    text = """
        main (float[1, 4] x) => (float[1, 3] y) <bool on = {1}, float ratio = {0.5}> {
          z = MatMul(x, w)  kept = Dropout(z, ratio, on)
          y, m, v = BatchNormalization<training_mode = 1>(kept, gamma, beta, mean, variance)
        }
    """
    onnx.save(parsed(text, w=W, gamma=[2] * 3, beta=[1] * 3, mean=[3] * 3, variance=[4] * 3), "m.onnx")
    np.savez("d.npz", x=X)
    anfora("run m.onnx --inputs d.npz --outputs o.npz")
    np.testing.assert_allclose(np.load("o.npz")["y"], X @ W - 2, atol=1e-5)


@pytest.mark.parametrize(
    ("header", "words", "target"),
    [
        ("x,y,z,w,activity", None, None),
        ("a,b,sex,d,price", 2, None),
        ("a,b,c,d,label,target", None, None),
        ("a,b,c,d,price,remarks", 5, None),
        ("a,b,c,d,price", None, "price"),
        ("a,b,c,d,Label,remarks", 5, "Label"),
        ("y,a,b,c,d", None, "y"),
    ],
)
def test_only_a_target_beyond_doubt_is_taken(header, words, target):
    dense(w=W[:, :1])
    columns = list(RNG.normal(size=(header.count(",") + 1, 20)))
    if words is not None:
        columns[words] = ["f", "m"] * 10 if words == 2 else [f"remark {at}" for at in range(20)]
    table("d.csv", header, *columns)
    said = anfora("train m.onnx --data d.csv --out run", code=int(target is None))
    assert ("name it with --target" if target is None else f"mse on `{target}`") in said


@pytest.mark.parametrize(
    ("scale", "rate", "advice"),
    [(1, 0.05, "wrote"), (1, 1e-7, "the learning rate"), (3000, 1e-7, "the features are unscaled")],
)
def test_the_last_line_says_if_the_loss_has_not_fallen(scale, rate, advice):
    dense()
    np.savez("d.npz", x=X * scale, y=LABELS)
    last = anfora(f"train m.onnx --data d.npz --lr {rate} --epochs 5 --out run").splitlines()[-1]
    assert advice in last
    assert ("has not fallen" in last) == (advice != "wrote")


@pytest.mark.parametrize("adapter", ["", "--lora w"])
def test_a_model_with_a_head_is_written_as_onnx_and_keeps_its_warnings(adapter):
    dense(ending="q, s, p = DynamicQuantizeLinear(z)  r = Cast<to = 1>(q)  t = Mul(r, s)  y = Add(z, t)")
    np.savez("d.npz", x=X[:32], y=LABELS[:32])
    Path("h.anf").write_text(HEAD)
    said = anfora(
        "train m.onnx --head h.anf --data d.npz --validation d.npz --lr 0.1 --steps 3 --out run", adapter
    )
    assert "no gradient passes through an operator on quantised values" in said
    onnx.checker.check_model("run/model.onnx", full_check=True)
    loss = F.cross_entropy(torch.tensor(in_onnxruntime("run/model.onnx", X[:32])), torch.tensor(LABELS[:32]))
    assert metrics()[-1]["validation_loss"] == pytest.approx(loss.item(), 1e-4)


def test_predictions_name_their_images_and_hold_no_formula():
    for at, name in enumerate(["=dark/=1+1.png", "=dark/b.png", "light/@c.png", "light/d.png"]):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), 80 * at).save(Path("photos", name))
    Path("m.anf").write_text(
        "weight w: f32[4, 2] = 0;  fn main(x: f32[n, 1, 2, 2]) { reshape(x - 0.5, shape=[n, 4]) @ w }"
    )
    anfora("train m.anf --data photos --lr 0.1 --steps 5 --out run")
    anfora("run run/checkpoint.safetensors --inputs photos --outputs p.csv")
    assert [(row["file"], row["prediction"]) for row in rows_of("p.csv")] == [
        ("'=dark/=1+1.png", "'=dark"),
        ("'=dark/b.png", "'=dark"),
        ("light/@c.png", "light"),
        ("light/d.png", "light"),
    ]
