"""Models from both of PyTorch's exporters train as they do in PyTorch, and ONNX Runtime runs the result."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import anfora

pytestmark = pytest.mark.filterwarnings("ignore")


class Encoder(nn.Module):
    """Its causal mask and its scales are initializers or constants, and must not be trained."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 16), nn.Parameter(torch.randn(1, 12, 16))
        self.norm, self.mix, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 3)
        self.feed = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))
        self.register_buffer("mask", torch.full((12, 12), -torch.inf).triu(1))

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) * 0.25 + self.positions[:, :length]
        q, k, v = (
            part.view(batch, length, 2, 8).transpose(1, 2) for part in self.mix(self.norm(x)).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, self.mask[:length, :length])
        x = x + mixed.transpose(1, 2).flatten(2)
        return self.head((x + self.feed(x))[:, -1])


class StockEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layer(x).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(4, 5, bidirectional=True), nn.GRU(10, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x.transpose(0, 1))[0])[1][0])


def images():
    return nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.MaxPool2d(2),
        ),
        *(
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 4, 3, 2),
            nn.AvgPool2d(3, 2, 1),
        ),
        *(nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


class Function(nn.Module):
    """The older exporter can keep this as a local function."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.inner(x).tanh()


def functions():
    return nn.Sequential(Function(), Function(), nn.Linear(4, 3))


def resizing():
    return nn.Sequential(
        *(nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2, dilation=2), nn.Upsample((7, 9), mode="bicubic")),
        *(nn.Upsample(scale_factor=2), nn.Upsample((3, 4), mode="bilinear", align_corners=True)),
        *(nn.Flatten(), nn.Linear(48, 3)),
    )


class Tables(nn.Module):
    """The newer exporter computes both tables beforehand, and stores them as it stores weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(4))
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.first(x) * self.rates.cos() + self.rates.sin())


# A model, its input for a batch size and a length, and the axes that are dynamic.
CASES = {
    "encoder": (Encoder, lambda rows, length: torch.randint(11, (rows, length)), ("batch", "length")),
    "stock encoder": (StockEncoder, lambda rows, _: torch.randn(rows, 5, 8), ("batch",)),
    "images": (images, lambda rows, _: torch.randn(rows, 2, 6, 8), ("batch",)),
    "resizing": (resizing, lambda rows, _: torch.randn(rows, 2, 3, 4), ("batch",)),
    "functions": (functions, lambda rows, _: torch.randn(rows, 4), ("batch",)),
    "tables": (Tables, lambda rows, _: torch.randn(rows, 4), ("batch",)),
    "recurrent": (Recurrent, lambda rows, length: torch.randn(rows, length, 4), ("batch", "length")),
}
EXPORTS = [(name, False) for name in CASES if name != "tables"]
EXPORTS += [(name, True) for name in CASES if name not in ("functions", "recurrent", "resizing")]


@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_training_an_export(name, dynamo, tmp_path):
    torch.manual_seed(0)
    make, sample, axes = CASES[name]
    module, path = make(), tmp_path / "model.onnx"
    # The exporters merge parameters that are equal.
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    axes = dict(enumerate(axes))
    shapes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    if name == "functions":
        shapes["export_modules_as_functions"] = {Function}
    torch.onnx.export(module, (sample(3, 7),), path, input_names=["x"], dynamo=dynamo, **shapes)

    model = anfora.load(path)
    # The older exporter does not say that the table of positions is a parameter.
    chosen = "*" if (name, dynamo) == ("encoder", False) else ()
    trainer = anfora.Trainer(model, "cross-entropy", anfora.optim.SGD(lr=0.3), train=chosen)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
    for rows, length in ((4, 6), (1, 1), (4, 6)):
        x, labels = sample(rows, length), torch.randint(3, (rows,))
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        assert trainer.step(x.numpy(), labels.numpy()) == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)

    model.save(tmp_path / "trained.onnx")
    x = sample(2, 9)
    (reloaded,) = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, {"x": x.numpy()})
    for outputs in (reloaded, model(x.numpy())[0]):
        np.testing.assert_allclose(outputs, module(x).detach().numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("opset", [13, 17])
def test_batch_norm_exported_in_training_mode_moves_its_statistics(opset, tmp_path):
    module, path = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh()), tmp_path / "model.onnx"
    x, target = torch.randn(4, 2, 5, 5), torch.randn(4, 3, 3, 3)
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(module, (x,), path, dynamo=False, opset_version=opset, **options)
    model = anfora.load(path)
    module.load_state_dict({name: torch.tensor(value) for name, value in model.weights.items()}, strict=False)
    before = module[1].running_var.clone()
    anfora.Trainer(model, "mse", anfora.optim.SGD(lr=1)).step(x.numpy(), target.numpy())
    functional.mse_loss(module(x), target).backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    # ONNX averages the biased variance of the 36 values, and PyTorch the unbiased one.
    module[1].running_var.lerp_(0.9 * before, 1 / 36)
    for name, value in model.weights.items():
        np.testing.assert_allclose(value, module.state_dict()[name], rtol=1e-5, atol=1e-6, err_msg=name)
