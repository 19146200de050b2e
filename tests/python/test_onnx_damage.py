"""`anfora train` repairs what an export has changed, or names it, and trains as PyTorch does."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import timm
import torch
from test_cli import anfora, in_a_new_folder, metrics  # noqa: F401
from test_onnx_files import parsed
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore")

DAMAGE = ("untied", "merged", "folded", "computed from parameters")


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.tokens.weight
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.mix = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        self.log_scale = nn.Parameter(torch.randn(4))

    def forward(self, ids):
        x = self.mix(self.first(self.tokens(ids)).transpose(1, 2)).transpose(1, 2)
        return self.head(self.first(self.second(x * self.log_scale.exp())))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, DAMAGE[2:]),
        ({"optimize": False}, ()),
        ({"dynamo": False}, ("folded",)),
        ({"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}, ()),
    ],
)
def test_export_damage_is_named(options, expected):
    ids = torch.randint(7, (2, 3))
    torch.onnx.export(Fragile().eval(), (ids,), "model.onnx", **options)
    np.savez("data.npz", ids, ids)
    said = anfora("train model.onnx --data data.npz --out run")
    assert tuple(word for word in DAMAGE if word in said) == expected


class Fresh(nn.Module):
    """An exporter unties its head, merges its norms, drops its zero biases, and repeats its token."""

    def __init__(self, is_recorded):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 4, 0 if is_recorded else None), nn.Linear(4, 7, bias=False)
        self.head.weight, self.is_recorded = self.tokens.weight, is_recorded
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.mix, self.gate = nn.Conv1d(4, 4, 1), nn.Linear(4, 4)
        self.token, self.segments = nn.Parameter(torch.randn(1, 1, 4)), nn.Embedding(2, 4)
        nn.init.zeros_(self.mix.bias)
        nn.init.zeros_(self.gate.bias)

    def forward(self, ids):
        x = torch.cat([self.token.expand(len(ids), 1, 4), self.tokens(ids[:, 1:])], 1)
        x = self.first(x + self.segments(torch.zeros(ids.shape, dtype=torch.long)))
        x = self.mix(x.transpose(1, 2)).transpose(1, 2)
        gate = self.gate(x.mean(1)).tanh()[:, None]
        # Only the newer exporter records a `detach`.
        return self.head(self.second(x * (x.sigmoid().detach() if self.is_recorded else x) + gate))


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"dynamo": False}])
def test_a_repaired_export_trains_as_its_module_does(options):
    torch.manual_seed(0)
    module, (ids, labels) = Fresh("dynamo" not in options).eval(), torch.randint(7, (2, 4, 5))
    torch.onnx.export(module, (ids,), "model.onnx", input_names=["ids"], **options)
    np.savez("data.npz", ids, labels)
    train = "--data data.npz --optimizer sgd --lr 0.3 --steps 2" + " --train *" * ("dynamo" in options)
    assert "warning: the exporter" not in anfora("train model.onnx", train, "--out first")
    anfora("train first/model.onnx", train, "--out run")
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
    for line in metrics("first") + metrics():
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(ids).mT, labels)
        loss.backward()
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    onnx.checker.check_model("run/model.onnx", full_check=True)
    written = onnxruntime.InferenceSession("run/model.onnx").run(None, {"ids": ids.numpy()})[0]
    np.testing.assert_allclose(written, module(ids).detach(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("pattern", [None, "positions", "*"])
def test_what_may_be_a_constant_is_trained_only_on_request_and_a_scale_never(pattern):
    text = """
        main (float[n, 2, 4] x) => (float[n, 2, 3] y) <int8[3] codes = {1, 2, 3}> {
          scaled = Mul(x, inverse_std)  placed = Add(scaled, positions)  h = MatMul(placed, w)
          offset = DequantizeLinear<axis = 0>(codes, scale)  y = Add(h, offset)
        }
    """
    random = np.random.default_rng(0).random
    first = {"inverse_std": random(4), "positions": random((2, 4)), "w": random((4, 3)), "scale": random(3)}
    onnx.save(parsed(text, **first), "model.onnx")
    np.savez("data.npz", random((8, 2, 4)), random((8, 2, 3)))
    said = anfora("train model.onnx --data data.npz --out run", f"--train {pattern}" if pattern else "")
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("run/model.onnx").graph.initializer}
    moved = {name for name, value in first.items() if (stored[name] != np.float32(value)).any()}
    assert moved == {None: {"w"}, "positions": {"positions"}, "*": set(first) - {"scale"}}[pattern]
    assert ("it may be a constant" in said) == (pattern != "*")


@pytest.mark.parametrize(("dynamo", "updates"), [(True, True), (False, False)])
def test_a_resnet_trains_as_in_pytorch(dynamo, updates):
    torch.manual_seed(0)
    resnet = timm.models.ResNet(
        timm.models.resnet.BasicBlock, (1, 1, 1, 1), 3, channels=(8, 8, 16, 16)
    ).eval()
    for value in resnet.state_dict().values():
        value += (torch.rand(value.shape) * 0.1).to(value.dtype) * (value.dim() == 1)
    x, labels = torch.randn(8, 3, 48, 48), torch.randint(3, (8,))
    options = {"optimize": False} if dynamo else {"do_constant_folding": False}
    torch.onnx.export(resnet, (x[:1],), "resnet.onnx", dynamo=dynamo, **options)
    np.savez("data.npz", x, labels)
    said = anfora(
        "train resnet.onnx --data data.npz --batch-size 4 --no-shuffle --optimizer sgd --lr 0.05 --out run",
        "--update-batch-norm" * updates,
    )
    assert not any(word in said for word in DAMAGE)
    assert ("inference mode" in said) != updates

    optimizer = torch.optim.SGD(resnet.train(updates).parameters(), lr=0.05)
    for line, images, wanted in zip(metrics(), x.split(4), labels.split(4), strict=True):
        optimizer.zero_grad()
        loss = functional.cross_entropy(resnet(images), wanted)
        loss.backward()
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    weights = safetensors.numpy.load_file("run/weights.safetensors")
    for name, value in resnet.state_dict().items():
        if value.is_floating_point():
            np.testing.assert_allclose(weights[name], value, rtol=1e-3, atol=1e-4, err_msg=name)
