"""The published ONNX file of all-MiniLM-L6-v2, and the example that fine-tunes it."""

import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import anfora

EXAMPLE = Path(__file__).parents[2] / "examples" / "minilm_sst2.py"
spec = importlib.util.spec_from_file_location("minilm_sst2", EXAMPLE)
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)


@pytest.fixture
def sentences(tmp_path):
    """Made-up reviews, unless ANFORA_SST2 names the real ones."""
    subjects = ["the film", "its cast", "the second half of this story", "every scene", "the music"]
    verdicts = ["dull", "a delight", "far too long to be worth anyone's evening", "warm , funny and wise"]
    pairs = itertools.product(subjects, ["is", "turns out to be"], enumerate(verdicts))
    path = tmp_path / "reviews.tsv"
    path.write_text("".join(f"{what} {verb} {verdict}\t{at % 2}\n" for what, verb, (at, verdict) in pairs))
    return Path(os.environ.get("ANFORA_SST2", path))


def test_outputs_match_onnxruntime_at_any_batch_and_length():
    path = hf_hub_download(example.REPOSITORY, "onnx/model.onnx")
    model, session, rng = anfora.load(path), onnxruntime.InferenceSession(path), np.random.default_rng(0)
    for shape in ((1, 1), (1, 9), (3, 17), (8, 32), (2, 129), (1, 512)):
        inputs = {
            "input_ids": rng.integers(0, 30522, shape),
            "attention_mask": (np.arange(shape[1]) <= rng.integers(0, shape[1], (shape[0], 1))).astype(
                np.int64
            ),
            "token_type_ids": rng.integers(0, 2, shape),
        }
        np.testing.assert_allclose(model(**inputs)[0], session.run(None, inputs)[0], rtol=0, atol=2e-4)
    with pytest.raises(anfora.Error, match="node `/embeddings/Add_1`"):
        model(*np.ones((3, 1, 513), np.int64))


def test_the_first_ten_losses_match_pytorch(sentences):
    model = example.load_model()
    encoder = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    head = [
        torch.tensor(model.weights[f"classifier.{name}"], requires_grad=True) for name in ("weight", "bias")
    ]
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head], lr=1e-4, fused=True)
    trainer = anfora.Trainer(model, "cross-entropy", anfora.optim.AdamW(lr=1e-4))
    examples = example.read_examples(sentences)
    for batch in itertools.islice(
        example.batches(examples, min(32, len(examples) // 10), np.random.default_rng(0)), 10
    ):
        inputs = {name: torch.tensor(array) for name, array in batch.items()}
        labels, mask = inputs.pop("target"), inputs["attention_mask"][..., None]
        pooled = (encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        loss = torch.nn.functional.cross_entropy(torch.nn.functional.linear(pooled, *head), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ours = trainer.step(**batch)
        print(f"{ours:.7f} {loss.item():.7f}")
        assert ours == pytest.approx(loss.item(), abs=2e-5)
    assert trainer.steps == 10


def test_the_example_needs_no_pytorch(sentences):
    without_torch = (
        f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, None, '__main__')"
    )
    command = [
        sys.executable,
        "-c",
        without_torch,
        sentences,
        sentences,
        "--steps",
        "2",
        "--batch-size",
        "20",
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "step 2/2" in output
    assert "dev accuracy" in output
