"""Write cases for MindSpore's common layers, losses and optimizers (2.10, CPU).

Usage: python make_layer_cases.py OUTDIR
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mindspore as ms
import numpy as np
from make_mindspore_cases import RNG, TrainStep, export_case, normal, randomised
from mindspore import nn, ops


def convnet() -> nn.Cell:
    return nn.SequentialCell(
        nn.Conv2d(2, 4, 3, stride=2, pad_mode="same"),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, pad_mode="same"),
        nn.Conv2dTranspose(4, 4, 3, stride=2),
        nn.Conv2d(4, 4, 3, pad_mode="pad", padding=1, group=2, has_bias=True),
        nn.Tanh(),
        nn.AvgPool2d(3, 2, pad_mode="same"),
        nn.AvgPool2d(2, 1),
        nn.Flatten(),
        nn.Dense(16, 3),
    )


class Encoder(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Dense(8, 3)

    def construct(self, ids: ms.Tensor) -> ms.Tensor:
        hidden = self.layer(self.embedding(ids))
        return self.head(hidden[:, 0] + hidden.mean(axis=1))


class Activations(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Dense(4, 6), nn.Dense(6, 3)
        self.functions = nn.CellList(
            [
                *(nn.Sigmoid(), nn.Tanh(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.ELU(), nn.SeLU(), nn.SiLU()),
                *(nn.HSwish(), nn.HSigmoid(), nn.Mish(), nn.GELU(approximate=False), nn.PReLU(6)),
                *(nn.Softmax(), nn.LogSoftmax(), nn.LogSigmoid(), nn.Softsign()),
            ]
        )

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        hidden = self.first(x) * 3
        total = ops.softplus(hidden)
        for function in self.functions:
            total = total + function(hidden)
        return self.last(total / 16)


class Arithmetic(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm, self.last = nn.Dense(4, 6), nn.GroupNorm(2, 6), nn.Dense(6, 3)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        h = self.first(x)
        left, right = ops.split(h, 3, axis=1)
        h = ops.cat((ops.maximum(left, right), ops.exp(-left.abs()) / ops.sqrt(right**2 + 1)), axis=1)
        # MindSpore's CPU gradient of a reversing slice is wrong, so none flows through this one.
        reverse = ops.stop_gradient(h[:, ::-1])
        h = ops.where(h > 0.5, ops.log(h.abs() + 1), ops.sin(h)) + reverse + ops.rsqrt(h * h + 2)
        h = ops.stack((h, h.clamp(-0.5, 0.5), ops.tile(h[:, 1:3], (1, 3))), axis=-1).unsqueeze(2)
        h = self.norm(h).squeeze(2)
        return self.last(h.amax(-1) + h.sum(-1) + h.swapaxes(1, 2)[:, 1])


class Repeated(nn.Cell):
    """Applies one layer until its result is small, to any number of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.flatten, self.layer = nn.Flatten(), nn.Dense(6, 6)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        h = self.flatten(x)
        limit = ops.ones((), ms.float32)
        while h.abs().mean() * 4 > limit:
            h, limit = ops.tanh(self.layer(h)), limit + 0.5
        return h.reshape(x.shape[0] * 2, 3)


def dynamic_case(out: Path) -> None:
    net, data = randomised(Repeated()), {}
    ms.export(
        net,
        ms.Tensor(shape=[None, 2, 3], dtype=ms.float32),
        file_name=str(out / "dynamic"),
        file_format="MINDIR",
    )
    for i, rows in enumerate((1, 4)):
        x = normal(rows, 2, 3)
        data |= {f"call{i}.in0": x, f"call{i}.out0": net(ms.Tensor(x)).asnumpy()}
    np.savez_compressed(out / "dynamic", **data)


def dropout_case(out: Path) -> None:
    """Its masks are random, so it has no recorded values."""
    net = nn.SequentialCell(nn.Dense(1, 1000, weight_init="ones", has_bias=False), nn.Dropout(p=0.25))
    step = LossStep(net, nn.MSELoss(), nn.Momentum(net.trainable_params(), 100.0, 0.0)).set_train()
    inputs = [ms.Tensor(np.zeros(shape, np.float32)) for shape in ((1, 1), (1, 1000))]
    ms.export(step, *inputs, file_name=str(out / "train_dropout"), file_format="MINDIR")


class LossStep(TrainStep):
    def __init__(self, net: nn.Cell, criterion: nn.Cell, optimizer: nn.Optimizer) -> None:
        super().__init__(net, optimizer)
        self.criterion = criterion

    def loss(self, x: ms.Tensor, y: ms.Tensor) -> ms.Tensor:
        return self.criterion(self.net(x), y)


def cases(out: Path) -> None:
    labels = RNG.integers(0, 3, 4).astype(np.int32)
    ids = RNG.integers(0, 11, (4, 5)).astype(np.int32)
    sparse_loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    table: list[tuple[str, Callable[[], nn.Cell], np.ndarray, np.ndarray, nn.Cell, Callable]] = [
        ("convnet", convnet, normal(4, 2, 10, 10), labels, nn.CrossEntropyLoss(), adam),
        ("encoder", Encoder, ids, labels, sparse_loss, adamw),
        ("activations", Activations, normal(4, 4), abs(normal(4, 3)) % 1, nn.BCEWithLogitsLoss(), sgd),
        ("arithmetic", Arithmetic, normal(4, 4), normal(4, 3), nn.MSELoss(), adagrad),
    ]
    for name, model, x, target, criterion, optimizer in table:
        net = randomised(model())
        export_case(out / name, net, [[x]])
        step = LossStep(net, criterion, optimizer(net.trainable_params())).set_train()
        export_case(out / f"train_{name}", step, [[x, target]] * 3, stateful=True)


# A large epsilon keeps rounding noise in a zero gradient from becoming a whole step.
def adam(parameters: list[ms.Parameter]) -> nn.Optimizer:
    return nn.Adam(parameters, learning_rate=0.01, eps=1e-3, weight_decay=0.01)


def adamw(parameters: list[ms.Parameter]) -> nn.Optimizer:
    return nn.AdamWeightDecay(parameters, learning_rate=0.01, eps=1e-3, weight_decay=0.1)


def sgd(parameters: list[ms.Parameter]) -> nn.Optimizer:
    return nn.SGD(parameters, learning_rate=0.1, momentum=0.9, dampening=0.2, weight_decay=0.01)


def adagrad(parameters: list[ms.Parameter]) -> nn.Optimizer:
    return nn.Adagrad(parameters, learning_rate=0.05)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    out = Path(sys.argv[1]).resolve()
    ms.set_device("CPU")
    ms.set_seed(0)
    ms.set_context(mode=ms.GRAPH_MODE)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for write in (cases, dynamic_case, dropout_case):
            write(out)
    for path in out.glob("*.mindir"):  # MindSpore writes owner-only files
        path.chmod(0o644)


if __name__ == "__main__":
    main()
