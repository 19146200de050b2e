"""Uses an installed wheel as the README does. `scripts/test-wheel` runs it in a clean environment.

With `--torch` it also runs the README's PyTorch example, beside the same code in eager PyTorch.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import anfora

ROOT = Path(__file__).absolute().parents[2]
TABLE = np.loadtxt(ROOT / "examples/digits/digits.csv", np.float32, delimiter=",", skiprows=1)
PIXELS, DIGITS = TABLE[:, :-1], TABLE[:, -1].astype(int)
BATCHES = [slice(at, at + 32) for at in range(0, 1440, 32)]


def train_the_digits():
    model = anfora.load(ROOT / "examples/digits/model.anf")
    trainer = anfora.Trainer(model, loss="cross-entropy", optimizer=anfora.optim.AdamW(lr=3e-3))
    for rows in BATCHES * 10:
        trainer.step(PIXELS[rows], DIGITS[rows])
    with tempfile.TemporaryDirectory(suffix=" é数") as folder:
        trainer.save(path := Path(folder, "step.anfora"))
        (logits,) = anfora.load(path).predict(PIXELS[1440:])
    accuracy = (logits.argmax(1) == DIGITS[1440:]).mean()
    print(f"digits: accuracy {accuracy:.3f} on rows that it has not trained on")
    assert accuracy > 0.85


def run_the_pytorch_example():
    import torch
    from torch import nn

    def losses(source):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
        scope = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "F": nn.functional}
        exec(source, scope)
        x, y = torch.tensor(PIXELS) / 16, torch.tensor(DIGITS).long()
        return scope["step"], [scope["step"](x[rows], y[rows]).item() for rows in BATCHES]

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(import anfora\.torch\n.*?)```", readme, re.S)
    (step, found), (_, expected) = losses(example), losses(example.replace("@anfora.torch.compile\n", ""))
    print(f"PyTorch {torch.__version__}: the last loss is {found[-1]:.4f}, and eager's {expected[-1]:.4f}")
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert step.captures == 1


assert not [name for name in ("cargo", "rustc", "cc", "c++", "gcc", "clang", "cl") if shutil.which(name)]
assert Path(anfora.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
train_the_digits()
if "--torch" in sys.argv:
    run_the_pytorch_example()
