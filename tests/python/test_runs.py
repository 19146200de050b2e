"""`anfora train` never loses a run: kills, full disks, interrupts, and losses that are not finite."""

import importlib.util
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as xml
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch

PACKAGE = Path(importlib.util.find_spec("anfora").origin).absolute().parent
SAVED = Path(__file__).absolute().parents[1] / "data/saved"
# It has all that a checkpoint must hold: optimizer state, a buffer, and random numbers.
MODEL = """
weight w1: f32[8, 32] = normal(0, 0.4);
weight w2: f32[32, 3] = normal(0, 0.2);
frozen average: f32[32] = 0;
frozen key: i64 = 0;
fn main(x: f32[n, 8]) {
  h = tanh(x @ w1);
  assign(average, average * 0.9 + mean(h, axes=[0]) * 0.1);
  assign(key, key + 1);
  dropout(h - average, key, ratio=0.2) @ w2
}
"""
TRAIN = "train m.anf --data data.npz --holdout 0.2 --batch-size 7 --lr 0.01"
RECIPE = f"{TRAIN} --steps 440 --schedule cosine --warmup 5 --accumulate 2 --keep-best"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    monkeypatch.chdir(tmp_path)
    Path("m.anf").write_text(MODEL)
    random = np.random.default_rng(0)
    np.savez("data.npz", x=random.normal(size=(50, 8)).astype(np.float32), y=random.integers(3, size=50))


def start(command, **options):
    words = [sys.executable, "-m", "anfora", *command.split()]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def anfora(command, code=0, **options):
    process = start(command, **options)
    printed = process.communicate()[0]
    assert process.returncode == code, printed
    return printed


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def wait_for_lines(process, count, name="run/metrics.jsonl"):
    while process.poll() is None and not (
        Path(name).exists() and Path(name).read_text().count("\n") >= count
    ):
        time.sleep(0.001)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_run_that_is_killed_again_and_again_ends_in_the_same_bits(replaces):
    anfora(f"{RECIPE} --out unbroken")
    if replaces:
        anfora(f"{TRAIN} --out run")
    old, chance, killed = files("run") if replaces else {}, random.Random(0), 0
    command = f"{RECIPE} --out run --resume {'--overwrite' * replaces}"
    for lines in [0, 1, 2, 30, 90, 91, 200, 300]:
        process = start(f"{command} --checkpoint-every {chance.choice([1, 1, 3])} --threads {lines % 3 + 1}")
        wait_for_lines(process, lines, f"run/metrics{'.new' * replaces}.jsonl")
        time.sleep(chance.random() * 0.003)
        process.kill()
        process.communicate()
        if process.returncode == -signal.SIGKILL and lines < 100:
            killed += 1
            assert not replaces or old.items() <= files("run").items()
    assert killed > 3
    anfora(command)
    assert files("run") == files("unbroken")


def test_a_full_disk_loses_nothing():
    anfora(f"{RECIPE} --out unbroken")
    sizes = {name: len(contents) for name, contents in files("unbroken").items()}
    assert sizes["checkpoint.safetensors"] < sizes["metrics.jsonl"] - 1000
    command = f"{RECIPE} --out run --resume --checkpoint-every 20"
    for limit, victim in [
        (100, "metrics"),
        (3000, "checkpoint"),
        (sizes["metrics.jsonl"] - 1000, "metrics"),
        (0, "metrics"),
    ]:
        printed = anfora(
            command, 1, preexec_fn=lambda n=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (n, n))
        )
        assert f"error: run/{victim}" in printed
    assert "holds step 420, and --resume continues from there" in printed
    anfora(command)
    assert files("run") == files("unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_saves_and_stops(number):
    process = start(
        f"{TRAIN} --steps 100000000 --out run", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    wait_for_lines(process, 10)
    assert "another run is using it" in anfora(f"{TRAIN} --out run --overwrite", 1)
    process.send_signal(number)
    printed = process.communicate()[0]
    steps = len(metrics("run"))
    assert process.returncode == 128 + number
    assert f"stopped and saved after step {steps};" in printed
    assert f"resuming after step {steps}\n" in anfora(f"{TRAIN} --steps {steps + 9} --out run --resume")
    anfora(f"{TRAIN} --steps {steps + 9} --out unbroken")
    assert files("run") == files("unbroken")


def test_only_the_same_run_is_resumed():
    anfora(f"{TRAIN} --steps 8 --out run")
    before, data = files("run"), dict(np.load("data.npz"))
    data["x"][17, 3] += 1
    np.savez("other.npz", **data)
    Path("relu.anf").write_text(MODEL.replace("tanh", "relu"))
    Path("wide.anf").write_text(MODEL.replace("32", "33").replace("f33", "f32"))
    Path("start.anf").write_text(MODEL.replace("0.4", "0.5"))
    command = f"{TRAIN} --steps 20 --out run --resume"
    for old, new, message in [
        ("m.anf", "relu.anf", "another model: the graph differs"),
        ("m.anf", "wide.anf", "its `w1` is f32[8, 32], and not f32[8, 33]"),
        ("m.anf", "start.anf", "other first weights"),
        ("data.npz", "other.npz", "that run had other"),
        ("size 7", "size 8", "another --batch-size"),
        ("--resume", "--resume --seed 1", "another --seed"),
        ("--resume", "--resume --optimizer sgd", "the optimizer adam, and not sgd"),
        ("--resume", "--resume --freeze w1", "another choice of weights"),
        ("steps 20", "steps 7", "has taken 8 steps"),
        ("--resume", "", "continue it with --resume"),
    ]:
        assert message in anfora(command.replace(old, new), 1)
    assert files("run") == before

    whole = before["checkpoint.safetensors"]
    for damaged in (
        whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:],
        whole.replace(b"0.999", b"0.998"),
        whole[:-1],
    ):
        Path("run/checkpoint.safetensors").write_bytes(damaged)
        assert "run/checkpoint.safetensors: it is" in anfora(command, 1)
    Path("run/checkpoint.safetensors").write_bytes(whole.replace(b'version":"2', b'version":"7'))
    assert "version 7" in anfora(command, 1)
    Path("run/checkpoint.safetensors").unlink()
    assert "no checkpoint to resume from" in anfora(command, 1)

    # A finished run can be made longer, even from the middle of an epoch.
    Path("run/checkpoint.safetensors").write_bytes(whole)
    anfora(command)
    anfora(f"{TRAIN} --steps 20 --out unbroken")
    assert files("run") == files("unbroken")


def test_a_loss_that_is_not_finite_is_traced_and_the_checkpoint_stays():
    Path("log.anf").write_text("weight w: f32 = 1;\nfn main(x: f32[n]) {\n  mean(log(w * x))\n}")
    np.savez("ones.npz", x=np.ones(4, np.float32))
    command = "train log.anf --data ones.npz --optimizer sgd --checkpoint-every 2 --steps 9 --out run"
    printed = anfora(f"{command} --lr 0.2", 1)
    # The weight goes 1, 0.8, 0.55, 0.19, -0.89.
    assert "step 5: the loss is not finite: `log` at log.anf:3:8 makes NaN" in printed
    assert "holds step 4" in printed
    assert len(metrics("run")) == 4

    # The loss is finite where the slope of a root is not.
    Path("root.anf").write_text("weight w: f32 = 2;  fn main(x: f32[n]) { mean(sqrt(w - x)) }")
    printed = anfora("train root.anf --data ones.npz --optimizer sgd --lr 2 --steps 9 --out root", 1)
    assert "step 2: a gradient is not finite: `div` at the gradient of root.anf:1:47 makes an inf" in printed

    # The update itself overflows, and no loss has shown it yet.
    Path("line.anf").write_text("weight w: f32 = 0;  fn main(x: f32[n]) { w * mean(x) }")
    command = "train line.anf --data ones.npz --optimizer sgd --lr 2e38 --steps 9"
    printed, cause = anfora(f"{command} --checkpoint-every 1 --out line", 1), "it began in step 2: "
    assert "not written, because `w` holds -inf after step 2" in printed
    assert cause in printed
    assert safetensors.numpy.load_file("line/checkpoint.safetensors")["weight/w"] == np.float32(-2e38)
    printed = anfora(f"{command} --out unsaved", 1)
    assert "step 3: the loss is not finite: the weight `w` holds an infinity" in printed
    assert cause in printed


def test_early_stopping_keeps_the_best_weights():
    printed = anfora(f"{TRAIN} --epochs 200 --patience 3 --keep-best --out run")
    scores = {line["step"]: line["validation_loss"] for line in metrics("run") if "validation_loss" in line}
    best = min(scores, key=scores.get)
    assert best == list(scores)[-4]
    assert f"keeping the weights of step {best}" in printed
    anfora(f"{TRAIN} --steps {best} --out short")
    assert files("run")["weights.safetensors"] == files("short")["weights.safetensors"]
    lines = xml.parse("run/loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [len(metrics("run")), len(scores)]

    before = files("run")
    anfora(f"{TRAIN} --epochs 200 --patience 3 --keep-best --out run --resume")
    assert files("run") == before


def test_an_exported_step_trains_as_its_model_does():
    options = "--optimizer adamw --lr 0.02 --schedule linear --steps 12 --no-decay w2"
    anfora(f"train m.anf --data data.npz {options} --out direct")
    anfora(f"export m.anf {options} --out step.anfora")
    anfora("train step.anfora --data data.npz --steps 12 --out run")
    assert metrics("run") == metrics("direct")
    anfora("export run/checkpoint.safetensors --out weights.safetensors")
    assert Path("weights.safetensors").read_bytes() == files("direct")["weights.safetensors"]
    assert "with --optimizer" in anfora("train step.anfora --data data.npz --freeze w1 --out other", 2)
    assert "no checkpoint or saved step" in anfora("train weights.safetensors --data data.npz --out other", 1)
    assert "memory budget" in anfora("train step.anfora --data data.npz --memory-budget 0.1kB --out other", 1)
    assert "would replace it" in anfora("export step.anfora --out step.anfora", 1)
    assert "agree with the reference" in anfora("verify step.anfora")


def test_a_run_on_an_unrepaired_export_goes_on_as_it_began():
    """Anfora 0.1 took the first two steps, with one weight for two biases that were merged."""
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)
    model = onnx.parser.parse_model(Path("merged/model.txt").read_text())
    onnx.save(model, "merged.onnx")
    command = "train merged.onnx --data data.csv --optimizer sgd --lr 0.1 --out merged --resume"
    assert "resuming after step 2" in anfora(f"{command} --steps 3")
    assert "resuming after step 3" in anfora(f"{command} --steps 5")
    x, y = torch.tensor(np.loadtxt("data.csv", np.float32, delimiter=",", skiprows=1)).split(2, 1)
    w, bias = (
        torch.tensor(onnx.numpy_helper.to_array(x), requires_grad=True) for x in model.graph.initializer
    )
    optimizer = torch.optim.SGD([w, bias], lr=0.1)
    for line in metrics("merged"):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss((x @ w + bias).tanh() + bias, y)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        optimizer.step()
    (written,) = onnxruntime.InferenceSession("merged/model.onnx").run(None, {"x": x.numpy()})
    np.testing.assert_allclose(written, ((x @ w + bias).tanh() + bias).detach(), atol=1e-5)


@pytest.mark.parametrize("version", sorted(path.name for path in SAVED.glob("v*")))
def test_a_checkpoint_of_every_version_resumes(version):
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)
    command = Path("command.txt").read_text() + " --steps 12"
    assert "resuming after step 5" in anfora(f"{command} --out {version} --resume")
    anfora(f"{command} --out unbroken")
    # Another processor may round in another way.
    assert metrics(version) == [pytest.approx(line, rel=1e-4) for line in metrics("unbroken")[4:]]
