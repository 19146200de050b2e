"""ONNX's operators whose sizes come from data, against ONNX Runtime and PyTorch."""

import numpy as np
import pytest
import torch
from test_onnx_files import assert_runs_like_onnxruntime, parsed, saved

import anfora

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_nonzero_and_compress(share, tmp_path):
    text = """
        main (float[n, 3, m] x, bool[n] rows)
            => (int64[3, ?] at, float[?] picked, float[?, 3, m] kept, int64[2] size) {
          at = NonZero(x)  places = Transpose(at)  picked = GatherND(x, places)
          kept = Compress<axis = 0>(x, rows)  size = Shape(at)
        }
    """
    x = (RNG.normal(size=(300, 3, 2)) * (RNG.random((300, 3, 2)) < share)).astype(np.float32)
    assert_runs_like_onnxruntime(saved(parsed(text), tmp_path), x=x, rows=RNG.random(300) < share)


@pytest.mark.parametrize("settings", ["sorted = 1", "sorted = 0", "axis = 0", "axis = 0, sorted = 0"])
def test_unique(settings, tmp_path):
    shape = "?, 2" if "axis" in settings else "?"
    text = f"""
        main (int64[n, 2] x) => (int64[{shape}] y, int64[?] firsts, int64[?] inverse, int64[?] counts) {{
          y, firsts, inverse, counts = Unique<{settings}>(x)
        }}
    """
    assert_runs_like_onnxruntime(saved(parsed(text), tmp_path), x=RNG.integers(-4, 5, (150, 2)))


def test_a_loss_over_the_rows_that_a_mask_keeps_trains(tmp_path):
    text = """
        main (float[n, 4] x, bool[n] rows) => (float loss) {
          h = MatMul(x, w)  kept = Compress<axis = 0>(h, rows)  y = MatMul(kept, v)  z = Sin(y)
          loss = ReduceMean<keepdims = 0>(z)
        }
    """
    start = {"w": RNG.normal(size=(4, 5)), "v": RNG.normal(size=(5, 3))}
    model = anfora.load(saved(parsed(text, **start), tmp_path))
    trainer = anfora.Trainer(model, loss="output", optimizer=anfora.optim.SGD(lr=0.1))
    w, v = (torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in start.values())
    optimizer = torch.optim.SGD([w, v], 0.1)
    for count in range(10, 30):
        x, rows = torch.randn(count, 4), torch.arange(count) % (2 + count % 3) == 0
        optimizer.zero_grad()
        (expected := ((x @ w)[rows] @ v).sin().mean()).backward()
        optimizer.step()
        assert trainer.step(x.numpy(), rows.numpy()) == pytest.approx(expected.item(), abs=1e-5)
