"""Schedules, frozen weights, accumulation, LoRA and new heads, against PyTorch and ONNX Runtime."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import anfora
import anfora.torch
from anfora import optim


class Net(nn.Module):
    """`query` is exported as a nameless, transposed weight, and `out` as Gemm's."""

    def __init__(self):
        super().__init__()
        self.query, self.norm, self.out = nn.Linear(5, 6), nn.LayerNorm(6), nn.Linear(6, 3)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.out(self.norm(self.query(x).tanh()).mean(1))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    net, path = Net(), tmp_path_factory.mktemp("net") / "net.onnx"
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(
            net, (torch.zeros(2, 4, 5),), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
        )
    return net, path


@pytest.fixture
def net(exported):
    return copy.deepcopy(exported[0])


@pytest.fixture
def model(exported):
    return anfora.load(exported[1])


def batches(count, classes=3):
    torch.manual_seed(1)
    return [(torch.randn(7, 4, 5), torch.randint(classes, (7,))) for _ in range(count)]


def train_both(trainer, forward, optimizer, data, scheduler=None, accumulate=1):
    for step, (x, y) in enumerate(data, 1):
        loss = F.cross_entropy(forward(x), y)
        assert trainer.step(x.numpy(), y.numpy()) == pytest.approx(loss.item(), rel=1e-4), step
        (loss / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()


def assert_onnx_agrees(path, forward):
    onnx.checker.check_model(path, full_check=True)
    x = torch.randn(3, 4, 5)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, forward(x).detach(), atol=1e-4)


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_schedules_accumulation_and_spared_weights(net, model, decay):
    schedule = optim.Schedule(decay, warmup=6, steps=18, floor=0.1)
    ours = optim.SGD(0.3, weight_decay=0.2)
    trainer = anfora.Trainer(
        model, optimizer=ours, schedule=schedule, accumulate=2, no_decay=["bias", "norm"]
    )
    groups = [
        {"params": [p for p in net.parameters() if p.ndim == 2], "weight_decay": 0.2},
        {"params": [p for p in net.parameters() if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, 0.3)
    falling = {
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1, 0.1, 6),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 6, 0.03),
    }
    rising = lr_scheduler.LinearLR(optimizer, 1 / 7, total_iters=3)
    scheduler = lr_scheduler.SequentialLR(optimizer, [rising, falling[decay]()], [3])
    train_both(trainer, net, optimizer, batches(21), scheduler, accumulate=2)


def test_patterns_choose_the_weights(net, model, tmp_path):
    trainer = anfora.Trainer(
        model, optimizer=optim.AdamW(0.05), train=["query", "out.*"], freeze="query.bias"
    )
    train_both(trainer, net, torch.optim.AdamW([net.query.weight, *net.out.parameters()], 0.05), batches(4))
    model.save(tmp_path / "trained.onnx")
    assert_onnx_agrees(tmp_path / "trained.onnx", net)
    rows = {line.split()[0]: line.split()[-1] for line in trainer.summary().splitlines()}
    assert (rows["out.bias"], rows["query.bias"], rows["norm.weight"]) == ("trained", "frozen", "frozen")
    assert trainer.summary().endswith("51 of 69 values are trained")
    with pytest.raises(anfora.Error, match=r"`quer` matches no trainable parameter; they are: .*query.bias"):
        anfora.Trainer(model, freeze="quer")
    with pytest.raises(anfora.Error, match="every parameter is frozen"):
        anfora.Trainer(model, freeze="*")


def test_lora_trains_as_in_pytorch_and_is_merged(exported, net, model, tmp_path):
    adapted = model.with_lora(["query", "out"], rank=2, alpha=6)
    factors = {
        name: torch.tensor(w, requires_grad=True) for name, w in adapted.weights.items() if "lora" in name
    }
    nameless = next(name for name in model.weights if name.startswith("onnx::"))

    def forward(x):
        merged = {
            ours: net.get_parameter(ours) + 3 * factors[f"{theirs}.lora_b"] @ factors[f"{theirs}.lora_a"]
            for ours, theirs in [("query.weight", nameless), ("out.weight", "out.weight")]
        }
        return torch.func.functional_call(net, merged, x)

    trainer = anfora.Trainer(adapted, optimizer=optim.Adam(0.05), train="norm.bias")
    train_both(trainer, forward, torch.optim.Adam([*factors.values(), net.norm.bias], 0.05), batches(5))
    trainer.save(tmp_path / "step.anfora")
    anfora.load(tmp_path / "step.anfora").save(tmp_path / "merged.onnx", original=exported[1])
    assert_onnx_agrees(tmp_path / "merged.onnx", forward)
    adapted.save(tmp_path / "merged.safetensors")
    assert set(safetensors.torch.load_file(tmp_path / "merged.safetensors")) == set(model.weights)
    with pytest.raises(anfora.Error, match="`norm` matches no weight of a matmul"):
        model.with_lora("norm")


def test_lora_on_a_tied_weight_reaches_all_its_uses(tmp_path):
    (tmp_path / "tied.anf").write_text("""
        weight table: f32[6, 4] = normal(0, 1);
        fn turned(x) { transpose(x, axes=[1, 0]) }
        fn main(ids: i64[n]) { turned(table @ turned(tanh(gather(table, ids)))) }
    """)
    model, ids = anfora.load(tmp_path / "tied.anf"), np.arange(6)
    adapted = model.with_lora("table", rank=2)
    trainer = anfora.Trainer(adapted, optimizer=optim.Adam(0.1))
    assert [trainer.step(ids, ids[::-1]) for _ in range(9)][-1] < 0.7 * anfora.Trainer(model).loss(
        ids, ids[::-1]
    )
    adapted.save(tmp_path / "merged.safetensors")
    table = safetensors.torch.load_file(tmp_path / "merged.safetensors")["table"]
    np.testing.assert_allclose(adapted(ids)[0], table.tanh() @ table.T, atol=1e-5)


def test_a_new_head_trains_and_goes_back_to_onnx(net, model, tmp_path):
    headed = model.with_new_head(8)
    net.out = nn.Linear(6, 8)
    net.out.load_state_dict(
        {name: torch.tensor(headed.weights[f"out.{name}"]) for name in ("weight", "bias")}
    )
    assert 0.3 < net.out.weight.abs().max() <= 6**-0.5
    trainer = anfora.Trainer(headed, optimizer=optim.SGD(0.5), train="norm")
    train_both(
        trainer, net, torch.optim.SGD([*net.norm.parameters(), *net.out.parameters()], 0.5), batches(4, 8)
    )
    headed.save(tmp_path / "headed.onnx")
    assert_onnx_agrees(tmp_path / "headed.onnx", net)
    with pytest.raises(anfora.Error, match="the model ends in `tanh`"):
        model.with_head(
            f"fn main(`{model.outputs[0].name}`) {{ tanh(`{model.outputs[0].name}`) }}"
        ).with_new_head(2)


def test_validation_scores_all_rows_and_keeps_the_best(net, model):
    trainer, (x, y) = anfora.Trainer(model, optimizer=optim.SGD(0.1, maximize=True)), batches(1)[0]
    parts, start = (
        [(x[:5].numpy(), y[:5].numpy()), {"x": x[5:].numpy(), "target": y[5:].numpy()}],
        dict(model.weights),
    )
    expected = F.cross_entropy(net(x), y).item(), (net(x).argmax(1) == y).float().mean().item()
    assert trainer.validate(parts) == pytest.approx(expected, rel=1e-5)
    for _ in range(2):
        trainer.step(x.numpy(), y.numpy())
        trainer.validate(iter(parts))
    assert (trainer.best, trainer.stalled) == ((0, pytest.approx(expected[0], rel=1e-5)), 2)
    trainer.restore_best()
    np.testing.assert_equal(dict(model.weights), start)


def test_a_restored_trainer_goes_on_to_the_same_bits(exported, model, tmp_path):
    data, path = [(x.numpy(), y.numpy()) for x, y in batches(7)], tmp_path / "checkpoint.safetensors"

    def go_on(trainer, data):
        for batch in data:
            yield trainer.step(*batch)
            trainer.optimizer.lr *= 0.9

    trainer = anfora.Trainer(model, optimizer=optim.Adam(0.1, amsgrad=True), max_grad_norm=0.5, accumulate=2)
    list(go_on(trainer, data[:3]))
    trainer.notes["epoch"] = "1"
    trainer.save(path)
    expected = list(go_on(trainer, data[3:]))
    restored = anfora.Trainer(
        anfora.load(exported[1], threads=1), optimizer=optim.Adam(amsgrad=True), max_grad_norm=9, accumulate=2
    )
    restored.restore(path)
    for other in (restored, anfora.Trainer.load(path)):
        assert (other.steps, other.examples, other.notes) == (3, 21, {"epoch": "1"})
        assert list(go_on(other, data[3:])) == expected
        np.testing.assert_equal(dict(other.model.weights), dict(model.weights))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sum(softmax(w * x + f32[2]{0, -inf}) * sqrt(x))", r"`sqrt` at \S+:1:\d+ makes NaN$"),
        (
            "sum(softmax(exp(w * x * 100) + f32[2]{0, -inf}))",
            r"`exp` at \S+ makes an infinity, and then `softmax` at \S+ makes NaN",
        ),
        ("sum(w / (x - x))", r"`div` at \S+ makes an infinity$"),
        ("sum(x * bad * w)", "the weight `bad` holds an infinity$"),
    ],
)
def test_the_operator_that_spoils_the_loss_is_named(tmp_path, body, message):
    text = f"weight w: f32[2] = 1;  frozen bad: f32[2] = {{1, inf}};  fn main(x: f32[2]) {{ {body} }}"
    (tmp_path / "m.anf").write_text(text)
    with pytest.raises(anfora.Error, match=message):
        anfora.Trainer(anfora.load(tmp_path / "m.anf"), None).step(np.float32([2, -1]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_batch_norm_trains_as_in_pytorch_when_asked(tmp_path):
    torch.manual_seed(0)
    net, path = nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(20, 3)), tmp_path / "norm.onnx"
    for tensor in net[0].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    torch.onnx.export(
        net, (torch.zeros(2, 4, 5),), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
    )
    with pytest.warns(UserWarning, match="batch norm is in inference mode.*update_batch_norm=True"):
        anfora.Trainer(anfora.load(path))
    model = anfora.load(path, update_batch_norm=True)
    trainer, (x, y) = anfora.Trainer(model, optimizer=optim.SGD(0.1)), batches(1)[0]
    train_both(trainer, net, torch.optim.SGD(net.parameters(), 0.1), batches(4))
    assert trainer.loss(x.numpy(), y.numpy()) == pytest.approx(
        F.cross_entropy(net.eval()(x), y).item(), rel=1e-5
    )
    model.save(tmp_path / "trained.onnx")
    assert_onnx_agrees(tmp_path / "trained.onnx", net)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_memory_budget_lowers_the_peak_and_keeps_the_losses(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh())))
    x, y = torch.randn(2, 200, 16)
    torch.onnx.export(net, (x,), tmp_path / "deep.onnx", dynamo=False)

    def from_onnx(budget):
        trainer = anfora.Trainer(anfora.load(tmp_path / "deep.onnx", memory_budget=budget), "mse")
        return trainer.peak_memory(x.numpy(), y.numpy()), [
            trainer.step(x.numpy(), y.numpy()) for _ in range(2)
        ]

    def from_pytorch(budget):
        twin = copy.deepcopy(net)
        optimizer = torch.optim.AdamW(twin.parameters())
        step = anfora.torch.train_step(
            twin, optimizer, lambda m, x, y: F.mse_loss(m(x), y), memory_budget=budget
        )
        return step.peak_memory(x, y), [step(x, y).item() for _ in range(2)]

    for train in (from_onnx, from_pytorch):
        peak, losses = train(None)
        lower, same = train(peak * 3 // 4)
        assert lower <= peak * 3 // 4
        assert same == losses
        with pytest.raises(anfora.Error, match="memory budget"):
            train(100)
