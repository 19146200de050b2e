"""The CUDA back end, with eager PyTorch or the CPU back end as the source of expected values."""

import copy
import ctypes
import dataclasses
import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_halves
import numpy as np
import pytest
import test_torch_hazards as hazards
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import Twins, eager_step, sgd

import anfora
import anfora.torch

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
import workloads

needs_gpu = pytest.mark.needs("a GPU")

MLP = """
weight w1: f32[5, 8] = normal(0, 0.5);
weight w2: f32[8, 3] = normal(0, 0.5);
fn main(x: f32[n, 5]) -> (y) { tanh(x @ w1) @ w2 }
"""


@pytest.fixture(autouse=True)
def repeatable_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def mlp_file(tmp_path):
    (tmp_path / "mlp.anf").write_text(MLP)
    return tmp_path / "mlp.anf"


def test_a_missing_gpu_is_named(mlp_file):
    code = f"import anfora; anfora.load({str(mlp_file)!r}, device='cuda:99')"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert finished.returncode == 1
    assert "CUDA" in finished.stderr.splitlines()[-1]
    assert "panic" not in finished.stderr


def check(model, loss, batches, optimizer=sgd, clip=None):
    twins = Twins(model.cuda(), loss, optimizer, max_grad_norm=clip)
    for batch in batches:
        twins.train(*(x.cuda() for x in batch))


def through(model, x):
    """A mean with uneven weights: a uniform upstream gradient hides many faults."""
    y = model(x)
    y = (y[0] if isinstance(y, tuple) else y).flatten()
    return (y * torch.arange(len(y), device=y.device).cos()).sum() / len(y) ** 0.5


def perceptron():
    return nn.Sequential(nn.Linear(33, 70), nn.Tanh(), nn.Linear(70, 5))


def labelled(rows):
    return torch.randn(rows, 33), torch.randint(5, (rows,))


LAYERS = {
    "odd sizes": (perceptron, (37, 33)),
    "large products": (
        lambda: nn.Sequential(nn.Linear(700, 900), nn.GELU(), nn.Linear(900, 515)),
        (600, 700),
    ),
    "a long sum in the weight's gradient": (lambda: nn.Linear(20, 7), (30011, 20)),
    "long rows": (lambda: nn.LayerNorm(70001), (3, 70001)),
    "float64": (lambda: perceptron().double(), (37, 33)),
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2)),
        (5, 3, 19, 18),
    ),
    "lstm": (lambda: nn.LSTM(6, 9, 2, bidirectional=True), (7, 3, 6)),
    "gru": (lambda: nn.GRU(6, 9, batch_first=True), (3, 7, 6)),
    "lstm beyond a block's registers": (lambda: nn.LSTM(6, 122), (9, 5, 6)),
    "lstm beyond a block": (lambda: nn.LSTM(6, 200), (5, 3, 6)),
    "lstm on one sequence": (lambda: nn.LSTM(6, 9), (7, 1, 6)),
    "rnn": (lambda: nn.RNN(6, 33, bidirectional=True), (7, 3, 6)),
    "attention": (lambda: nn.TransformerEncoderLayer(24, 3, 40, 0.0, batch_first=True), (3, 11, 24)),
    "long attention": (lambda: nn.TransformerEncoderLayer(24, 2, 8, 0.0, batch_first=True), (1, 260, 24)),
}


@needs_gpu
@pytest.mark.parametrize("make", hazards.CASES)
def test_hazards(make):
    def on_the_gpu():
        case = make()

        # Some versions of PyTorch otherwise count the steps on the default device.
        def capturable(parameters):
            optimizer = case.optimizer(parameters)
            optimizer.param_groups[0]["capturable"] = True
            return optimizer

        return dataclasses.replace(case, optimizer=capturable)

    with torch.device("cuda"):
        hazards.test_three_steps_agree_with_eager(on_the_gpu)


@needs_gpu
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]
    model = make()
    check(model, through, [(torch.randn(shape, dtype=next(model.parameters()).dtype),) for _ in range(3)])


@needs_gpu
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.Adam(p, amsgrad=True),
        lambda p: torch.optim.RMSprop(p, 1e-3, centered=True),
    ],
)
def test_optimizers_with_changing_batch_sizes(make_optimizer, clip):
    check(perceptron(), workloads.classify, [labelled(n) for n in (16, 16, 9, 1, 16)], make_optimizer, clip)


@needs_gpu
def test_tied_embedding_with_repeated_ids():
    def loss(model, ids):
        return F.cross_entropy(F.linear(model(ids), model.weight), ids.flip(0))

    check(nn.Embedding(50, 6), loss, [(torch.randint(7, (3000,)),) for _ in range(3)])


@needs_gpu
def test_embedding_with_few_rows_in_use():
    check(nn.Embedding(9000, 16), through, [(torch.randint(300, (40, 25)) * 30,) for _ in range(3)])


@needs_gpu
def test_weights_and_batches_that_are_not_aligned():
    def shifted(x):
        return F.pad(x.flatten(), (1, 0))[1:].view_as(x)

    twins = Twins(nn.Linear(128, 256).cuda(), through)
    twins.train(torch.randn(64, 128, device="cuda"))
    twins.compiled.weight.data = shifted(twins.compiled.weight.data)
    twins.train(shifted(torch.randn(64, 128, device="cuda")), steps=2)


@needs_gpu
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_gives_eager_losses(name):
    eager, compiled = workloads.build(workloads.WORKLOADS[name]), workloads.build(workloads.WORKLOADS[name])
    step = anfora.torch.train_step(compiled.model.cuda(), compiled.optimizer, compiled.loss)
    for batch in eager.batches[:2] * 2:
        batch = [x.cuda() for x in batch]
        expected = eager_step(eager.model.cuda(), eager.optimizer, eager.loss, *batch).item()
        assert step(*batch).item() == pytest.approx(expected, rel=2e-3)


@needs_gpu
def test_a_failed_step_changes_nothing():
    model = nn.Sequential(nn.Embedding(10, 900), nn.BatchNorm1d(900), nn.Linear(900, 900)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = anfora.torch.train_step(model, optimizer, workloads.classify)
    ids, labels = torch.randint(10, (2, 512), device="cuda")
    step(ids, labels)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    for bad in [(ids.where(ids != ids[7], 1234), labels), (ids, labels.where(labels != labels[7], 1234))]:
        with pytest.raises(anfora.Error, match="1234"):
            step(*bad)
        torch.testing.assert_close(
            [model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0
        )
    step(ids, labels)
    assert not torch.equal(model[2].weight, before[0]["2.weight"])


@needs_gpu
def test_dropout_equals_the_cpus():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(33, 300), nn.Dropout(0.4), nn.Linear(300, 5)).to(device)
        step = anfora.torch.train_step(model, sgd(model.parameters()), workloads.classify)
        batch = [x.to(device) for x in labelled(100)]
        return [step(*batch).item() for _ in range(4)]

    assert train("cuda") == pytest.approx(train("cpu"), rel=1e-5)


@needs_gpu
def test_each_thread_keeps_the_order_of_its_current_stream():
    def trainer(stream):
        torch.manual_seed(0)
        model = perceptron().cuda()
        step = anfora.torch.train_step(model, sgd(model.parameters()), workloads.classify)
        x, y = (part.cuda() for part in labelled(64))
        step(x, y)
        torch.cuda.synchronize()

        def train():
            sums = []
            with torch.cuda.stream(stream):
                for _ in range(50):
                    torch.cuda._sleep(1_000_000)
                    step(x.mul_(-1.01), y)
                    sums.append(model[0].weight.sum())
                    if stream is None:
                        torch.cuda.synchronize()
                return torch.stack(sums).tolist()

        return train

    expected, trainers = trainer(None)(), [trainer(torch.cuda.Stream()) for _ in range(3)]
    with ThreadPoolExecutor(len(trainers)) as pool:
        assert list(pool.map(lambda train: train(), trainers)) == [expected] * len(trainers)


@needs_gpu
def test_torch_compile():
    eager, x = perceptron().cuda(), torch.randn(37, 33, device="cuda")
    compiled = copy.deepcopy(eager)
    through(eager, x).backward()
    through(torch.compile(compiled, backend=anfora.torch.backend), x).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (compiled, eager)))


@needs_gpu
@pytest.mark.parametrize("size", [256, 1024])
def test_tf32_follows_pytorchs_setting(size):
    layer, x = nn.Linear(size, size, bias=False).cuda(), torch.randn(size, size, device="cuda")
    step, exact = anfora.torch.eval_step(layer), x.double() @ layer.weight.double().T
    errors = []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors.append(((step(x) - exact).norm() / exact.norm()).item())
    assert errors[1] < 1e-5 < errors[0] < 1e-3


@needs_gpu
def test_convolutions_follow_pytorchs_setting_for_cudnn():
    layer, x = nn.Conv2d(64, 64, 3, bias=False).cuda(), torch.randn(16, 64, 32, 32, device="cuda")
    step, exact = anfora.torch.eval_step(layer), F.conv2d(x.double(), layer.weight.double())
    errors = []
    for allowed in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append(((step(x) - exact).norm() / exact.norm()).item())
    assert errors[1] < 1e-5 < errors[0] < 1e-3


@needs_gpu
def test_nvidias_override_forbids_tf32():
    code = """if True:
        import torch, anfora.torch
        torch.set_float32_matmul_precision("high")
        layer, x = torch.nn.Linear(256, 256, bias=False).cuda(), torch.randn(256, 256, device="cuda")
        exact = x.double() @ layer.weight.double().T
        assert (anfora.torch.eval_step(layer)(x) - exact).norm() < 1e-5 * exact.norm()
    """
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}, check=True)


@needs_gpu
def test_a_stream_may_be_destroyed_after_its_step():
    twins, batch = Twins(perceptron().cuda(), workloads.classify), [x.cuda() for x in labelled(64)]
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    twins.train(*batch)
    step = anfora.torch.eval_step(twins.compiled)
    expected = step(batch[0]).cpu()
    assert driver.cuStreamCreate(ctypes.byref(handle), 0) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        assert torch.equal(step(batch[0]).cpu(), expected)
    assert driver.cuStreamDestroy_v2(handle) == 0
    twins.train(*batch, steps=2)


@needs_gpu
@pytest.mark.parametrize("budget", [None, 500 << 20])
def test_pytorch_counts_the_memory_that_a_step_reports(budget):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(512, 512), nn.GELU()))).cuda()
    step = anfora.torch.train_step(
        model, sgd(model.parameters()), lambda m, x: m(x).square().mean(), memory_budget=budget
    )
    batches = [torch.randn(rows, 512, device="cuda") for rows in (12000, 9000, 16000, 14000)]
    gc.collect()
    before = torch.cuda.memory_allocated()
    for x in batches:
        step(x)
    taken, state = torch.cuda.memory_allocated() - before, sum(p.nbytes for p in model.parameters())
    reported = max(map(step.peak_memory, batches))
    assert 0.9 * reported < taken < reported + state + (2 << 20)
    assert (reported <= 500 << 20) == (budget is not None)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", cuda_halves.MODELS)
def test_autocast_is_as_exact_as_eager(name, dtype):
    cuda_halves.check(name, dtype, "cuda", scale=4)


@needs_gpu
def test_autocast_acts_on_the_parts_of_an_operator():
    @torch.autocast("cuda", torch.bfloat16)
    def results(model, x, y):
        h = model(x)
        losses = F.cross_entropy(h.mean((2, 3)), y), F.nll_loss(h.mean((2, 3)), y)
        sums = h[0, 0].trace(), torch.einsum("nchw->nc", h), torch.tensordot(x, x[0], 3)
        return h, *losses, *sums, h.square(), F.interpolate(h, scale_factor=2), torch.linalg.matmul(x, x)

    model = nn.Conv2d(4, 8, 3, padding="same").cuda()
    batch = torch.randn(2, 4, 6, 6, device="cuda"), torch.randint(8, (2,), device="cuda")
    found = anfora.torch.eval_step(model, results, strict=True)(*batch)
    torch.testing.assert_close(found, results(model, *batch), rtol=2e-2, atol=2e-2)


@needs_gpu
@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_under_autocast(kind, has_cudnn):
    model, x = kind(8, 16).cuda(), torch.randn(5, 8, device="cuda")
    with torch.backends.cudnn.flags(enabled=has_cudnn), torch.autocast("cuda", torch.bfloat16):
        found = anfora.torch.eval_step(model, strict=True)(x)
        torch.testing.assert_close(found, model(x), rtol=2e-2, atol=1e-2)


@needs_gpu
@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
def test_a_kernel_that_takes_its_tensors_memory():
    twice = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")
    compiled, x = anfora.torch.compile(lambda x: twice(x + 1) + 1), torch.randn(70, device="cuda")
    assert all(torch.equal(compiled(x), (x + 1) * 2 + 1) for _ in range(3))


@needs_gpu
def test_nesterovs_step_leaves_in_the_gradients_what_pytorchs_does():
    def gradients(compile):
        torch.manual_seed(0)
        model, batch = perceptron().cuda(), [x.cuda() for x in labelled(16)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)

        @compile
        def step():
            optimizer.zero_grad()
            workloads.classify(model, *batch).backward()
            optimizer.step()

        for _ in range(4):
            step()
        return [p.grad for p in model.parameters()]

    torch.testing.assert_close(gradients(anfora.torch.compile), gradients(lambda step: step))


@needs_gpu
def test_a_loaded_model_trains_as_on_the_cpu(mlp_file):
    random = np.random.default_rng(0)
    batches = [(random.normal(size=(n, 5)).astype("f4"), random.integers(3, size=n)) for n in (6, 6, 1, 40)]
    cpu, gpu = (anfora.Trainer(anfora.load(mlp_file, device=device)) for device in ("cpu", "cuda"))
    for x, y in batches:
        assert gpu.step(x, y) == pytest.approx(cpu.step(x, y), rel=1e-5)
    with pytest.raises(anfora.Error):
        gpu.step(x * np.nan, y)
    np.testing.assert_allclose(gpu.model(x)[0], cpu.model(x)[0], atol=1e-5)
    for name, weight in cpu.model.weights.items():
        np.testing.assert_allclose(gpu.model.weights[name], weight, atol=1e-6)


@needs_gpu
def test_a_saved_trainer_goes_on_with_the_same_bits(mlp_file, tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(6, 5)).astype("f4"), random.integers(3, size=6)
    unbroken = anfora.Trainer(anfora.load(mlp_file, device="cuda"))
    unbroken.step(x, y)
    unbroken.save(tmp_path / "saved.anfora")
    resumed = anfora.Trainer.load(tmp_path / "saved.anfora", device="cuda")
    assert [resumed.step(x, y) for _ in range(3)] == [unbroken.step(x, y) for _ in range(3)]


@needs_gpu
def test_the_command_trains_the_digits_example(tmp_path):
    digits = Path(__file__).parents[2] / "examples/digits"
    command = [sys.executable, "-m", "anfora", "train", digits / "model.anf", "--data", digits / "digits.csv"]
    options = ["--epochs=20", "--lr=0.003", "--holdout=0.2", "--device=cuda", "--out", tmp_path / "run"]
    subprocess.run(command + options, check=True)
    last = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["validation_accuracy"] >= 0.96
