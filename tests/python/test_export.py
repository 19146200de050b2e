"""Steps exported from PyTorch go on without it, with the losses that eager PyTorch has."""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import eager_step

import anfora
import anfora.torch

ROOT = Path(__file__).absolute().parents[2]
SAVED = ROOT / "tests/data/saved"


def classify(module, images, labels):
    logits = module(images)
    return F.cross_entropy(logits, labels), logits


def arrays(batch):
    return [tensor.numpy() for tensor in batch]


def test_the_character_gpt_continues_from_c(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/pytorch")
    import char_gpt

    # `cargo test` and `cargo build` both leave the library here.
    library = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/deps"
    if not (library / "libanfora_c.so").exists():
        subprocess.run(["cargo", "build", "-p", "anfora-capi"], cwd=ROOT, check=True)
    capi, program = ROOT / "crates/capi", tmp_path / "train"
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{capi}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run(["cc", capi / "examples/train.c", *flags, "-lanfora_c", "-o", program], check=True)

    torch.manual_seed(0)
    text = torch.tensor(list((ROOT / "LICENSE-APACHE").read_bytes()))
    windows = text.unfold(0, char_gpt.CONTEXT + 1, 1)
    first, later = (windows[torch.randint(len(windows), shape)] for shape in [(2, 4), (5, 3)])
    model, loss_fn = char_gpt.Gpt(128), char_gpt.next_character_loss
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)
    step = anfora.torch.train_step(model, optimizer, loss_fn, max_grad_norm=1.0)
    for ids in first:
        step(ids)
    step.export(tmp_path / "gpt.anfora")

    later.numpy().tofile(tmp_path / "ids")
    command = [program, "gpt.anfora", "ids", *map(str, later.shape[1:]), "next.anfora"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    expected = [eager_step(model, optimizer, loss_fn, ids, max_grad_norm=1.0).item() for ids in later]
    expected.append(loss_fn(model, later[-1]).item())
    assert [float(line.split()[-1]) for line in printed.splitlines()] == pytest.approx(expected, rel=1e-5)
    assert printed.startswith("step 3 ")

    trained, fresh = anfora.load(tmp_path / "next.anfora"), char_gpt.Gpt(128)
    trained.save(tmp_path / "gpt.safetensors")
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "gpt.safetensors"))
    short = first[0, :, :20]
    assert trained(ids=short.numpy())[0] == pytest.approx(loss_fn(fresh, short).item(), rel=1e-5)
    with pytest.raises(anfora.Error):
        trained(text[:140].reshape(2, 70).numpy())


@pytest.mark.parametrize(
    "optimize",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
        lambda p: torch.optim.Adam(p, 0.02, amsgrad=True, weight_decay=0.1, maximize=True),
        lambda p: torch.optim.RMSprop(p, 0.01, alpha=0.9, momentum=0.5, centered=True),
        lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.3, initial_accumulator_value=0.2),
        lambda p: anfora.torch.FTRL(p, 0.1, l1=0.001),
    ],
)
@pytest.mark.parametrize("taken", [0, 2])
def test_each_optimizer_goes_on_from_its_state(tmp_path, optimize, taken):
    torch.manual_seed(0)
    module, batch = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)),
        (torch.randn(6, 4), torch.arange(6) % 3),
    )
    optimizer = optimize([{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": 0.03}])

    def loss_fn(*args):
        return classify(*args)[0]

    for count in range(taken):
        # The bias joins late, and so has had fewer updates.
        module[0].bias.requires_grad = count > 0
        eager_step(module, optimizer, loss_fn, *batch)
    anfora.torch.train_step(module, optimizer, classify).export(tmp_path / "step.anfora", *batch)
    trainer = anfora.Trainer.load(tmp_path / "step.anfora")
    for _ in range(4):
        assert trainer.step(*arrays(batch)) == pytest.approx(
            eager_step(module, optimizer, loss_fn, *batch).item(), rel=1e-5
        )
        trainer.optimizers[1].lr *= 0.5
        optimizer.param_groups[1]["lr"] *= 0.5


class Vision(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(dropout)
        )
        self.head, self.spare = nn.Linear(4, 3), nn.Linear(2, 2)
        self.register_buffer("scale", torch.rand(8)[::2], persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        if self.training:
            self.seen = self.seen + 1
        return self.head(self.features(images).mean((2, 3)) * self.scale)


def test_buffers_layouts_accumulation_and_evaluation(tmp_path):
    torch.manual_seed(0)
    module = Vision(0).to(memory_format=torch.channels_last)
    data = [(torch.randn(rows, 2, 5, 5), torch.arange(rows) % 3) for rows in (4, 4, 4, 3, 6, 2)]
    step = anfora.torch.train_step(
        module, torch.optim.AdamW(module.parameters(), 0.05), classify, accumulate=2
    )
    for batch in data[:3]:
        step(*batch)
    module.eval()
    step.export(tmp_path / "step.anfora")
    assert not module.training
    trainer = anfora.Trainer.load(tmp_path / "step.anfora")
    assert [port.name for port in trainer.model.inputs] == ["images", "labels"]
    module.train()
    for batch in data[3:]:
        assert trainer.step(*arrays(batch)) == pytest.approx(step(*batch)[0].item(), rel=1e-5)

    scores, (_, logits) = trainer.evaluate(*arrays(data[0]))
    expected = classify(module.eval(), *data[0])
    assert scores.loss == pytest.approx(expected[0].item(), rel=1e-5)
    np.testing.assert_allclose(logits, expected[1].detach(), atol=1e-5)
    trainer.model.save(tmp_path / "weights.safetensors")
    found = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    torch.testing.assert_close(found, dict(module.state_dict()), check_stride=False)


def test_dropout_draws_new_masks_and_is_off_in_evaluation(tmp_path):
    module, batch = Vision(0.5), (torch.randn(4, 2, 5, 5), torch.arange(4) % 3)
    step = anfora.torch.train_step(module, torch.optim.SGD(module.parameters(), 0.0), classify)
    with pytest.raises(anfora.Error, match="has not been called"):
        step.export(tmp_path / "step.anfora")
    step.export(tmp_path / "step.anfora", *batch)
    trainer = anfora.Trainer.load(tmp_path / "step.anfora")
    assert trainer.loss(*arrays(batch)) == pytest.approx(classify(module.eval(), *batch)[0].item(), rel=1e-5)
    assert len({trainer.step(*arrays(batch)) for _ in range(3)}) == 3


def test_sizes_for_which_the_code_does_something_else_are_refused(tmp_path):
    def loss_fn(module, x):
        return module(x).sum() * (2 if x.shape[0] > 5 else 1)

    module = nn.Linear(2, 1)
    step = anfora.torch.train_step(module, torch.optim.SGD(module.parameters(), 0.1), loss_fn)
    step.export(tmp_path / "step.anfora", torch.ones(3, 2))
    trainer = anfora.Trainer.load(tmp_path / "step.anfora")
    assert trainer.step(np.ones((5, 2))) == pytest.approx(loss_fn(module, torch.ones(5, 2)).item(), rel=1e-5)
    for call in (trainer.step, trainer.loss):
        with pytest.raises(anfora.Error, match=r"the export assumes `s\d+ <= 5`"):
            call(np.ones((6, 2)))

    step = anfora.torch.train_step(
        module, torch.optim.SGD(module.parameters()), lambda m, x: m(x).sum() / len(x)
    )
    with pytest.warns(UserWarning, match=r"only inputs of the shapes \[\(3, 2\)\]"):
        step.export(tmp_path / "step.anfora", torch.ones(3, 2))


@pytest.mark.parametrize("version", sorted(path.name for path in SAVED.glob("v*")))
def test_a_step_of_every_version_opens(version):
    expected = json.loads((SAVED / version / "pytorch.json").read_text())
    trainer, batch = anfora.Trainer.load(SAVED / version / "step.anfora"), (expected["x"], expected["y"])
    assert [trainer.step(*batch) for _ in expected["losses"]] == pytest.approx(expected["losses"], rel=1e-5)
    assert trainer.loss(*batch) == pytest.approx(expected["evaluation"], rel=1e-5)


def counted(m, x):
    m.calls += 1
    return m(x).sum() * (2 if m.calls > 99 else 1)


def carried(m, x):
    m.state = (y := m(x)).detach() + getattr(m, "state", 0)
    return (y * m.state).sum()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (counted, "Python changes `calls` at each call"),
        (carried, "keeps a tensor from call to call"),
        (lambda m, x: m(x).sum() * m.weight_of_loss, "has changed from call to call"),
        (lambda m, x: m(x).sum() * (2 if random.random() > 2 else 1), "draws random numbers"),
        (lambda m, x: m(x).sum() * np.random.rand(), "draws random numbers"),
        (lambda m, x: m(x).sum() * m.weights.pop(), "does something else"),
        (lambda m, x: m(x).sum() * x.max().item(), "needs a tensor's values"),
        (lambda m, x: torch.linalg.svdvals(m(x)).sum(), "svd.* runs in PyTorch"),
    ],
)
@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
def test_a_step_that_needs_python_or_pytorch_is_refused_with_its_line(tmp_path, loss, cause):
    module, x = nn.Linear(2, 2), torch.ones(3, 2)
    module.calls, module.weights = 0, [1.0, 2.0, 3.0]
    step = anfora.torch.train_step(module, torch.optim.SGD(module.parameters(), 0.1), loss)
    for module.weight_of_loss in (1.0, 0.5) if "has changed" in cause else ():
        step(x)
    with pytest.raises(anfora.Error, match=rf"test_export.py:\d+: the step cannot be exported, as .*{cause}"):
        step.export(tmp_path / "step.anfora", x)
    assert (module.calls, len(module.weights), hasattr(module, "state")) == (0, 3, False) and not os.listdir(
        tmp_path
    )


def test_an_optimizer_that_needs_python_is_refused(tmp_path):
    module = nn.Linear(2, 1)
    wrapped, scheduled = (torch.optim.SGD(module.parameters()) for _ in range(2))
    wrapped.step = lambda: None
    for optimizer, cause in [(torch.optim.Adamax(module.parameters()), "Adamax"), (wrapped, "wrapped")]:
        with pytest.raises(anfora.Error, match=cause):
            anfora.torch.train_step(module, optimizer).export(tmp_path / "step.anfora", torch.ones(2))
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    anfora.torch.train_step(module, scheduled, lambda m, x: m(x).sum()).export(
        tmp_path / "step.anfora", torch.ones(3, 2)
    )


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] / 2


def with_what_python_may_do(m, x):
    y = Halved.apply(m(x) * torch.tensor([1.0, 0.5]))
    m.last = y
    if not y.isfinite().all() or torch.rand([]) < 0.0:
        return y.sum()
    (slope,) = torch.autograd.grad(y.sin().sum(), m.weight, create_graph=True)
    return slope.square().sum() + y.mean()


@pytest.mark.parametrize("name", ["python", "bert", "llama", "whisper"])
def test_steps_that_libraries_write(tmp_path, name):
    from test_torch_models import TRANSFORMERS

    torch.manual_seed(0)
    make, batch = TRANSFORMERS.get(
        name, (lambda: nn.Linear(2, 2), lambda step: {"x": torch.randn(2 + step, 2)})
    )
    module, loss = (
        make().train(),
        with_what_python_may_do if name == "python" else lambda m, **batch: m(**batch).loss,
    )
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    anfora.torch.train_step(module, optimizer, loss).export(tmp_path / "step.anfora", **batch(0))
    trainer = anfora.Trainer.load(tmp_path / "step.anfora")
    for data in map(batch, range(3)):
        found = trainer.step(**{key: x.numpy() for key, x in data.items()})
        assert found == pytest.approx(eager_step(module, optimizer, loss, **data).item(), rel=1e-4)
