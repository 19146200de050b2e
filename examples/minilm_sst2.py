"""Fine-tunes MiniLM, from its published ONNX file, to tell the sentiment of sentences.

    pip install huggingface_hub tokenizers
    python examples/minilm_sst2.py TRAIN.tsv DEV.tsv

Each line of the files is a sentence, a tab, and 0 or 1, as in the binary Stanford Sentiment Treebank
(Socher et al., 2013). PyTorch is not needed.
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import anfora

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 128

# The head's parameters name an output and an input of the encoder.
HEAD = """
weight classifier.weight: f32[2, 384] = normal(0, 0.02);
weight classifier.bias: f32[2] = 0;

fn main(last_hidden_state: f32[batch, length, 384], attention_mask: i64[batch, length]) -> (logits) {
  mask = reshape(cast(attention_mask, to=f32), shape=[batch, length, 1]);
  pooled = sum(last_hidden_state * mask, axes=[1]) / sum(mask, axes=[1]);
  linear(pooled, classifier.weight, classifier.bias)
}
"""

Example = tuple[list[int], int]
Batch = dict[str, NDArray[np.int64]]


def load_model(seed: int = 0, device: str = "cpu") -> anfora.Model:
    encoder = anfora.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), seed=seed, device=device)
    return encoder.with_head(HEAD)


def read_examples(path: Path) -> list[Example]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    examples = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        sentence, _, label = line.rstrip().rpartition("\t")
        if label in ("0", "1"):
            examples.append((tokenizer.encode(sentence).ids, int(label)))
        elif line.strip() and (number, label) != (1, "label"):
            raise anfora.Error(f"{path}, line {number}: expected a sentence, a tab, and 0 or 1")
    if not examples:
        raise anfora.Error(f"{path}: it has no sentences")
    return examples


def padded(examples: list[Example]) -> Batch:
    """Each length is compiled for once, so lengths are rounded up to keep them few."""
    ids = np.zeros((len(examples), 8 * math.ceil(max(len(tokens) for tokens, _ in examples) / 8)), np.int64)
    mask = np.zeros_like(ids)
    for row, (tokens, _) in enumerate(examples):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    labels = np.array([label for _, label in examples])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids), "target": labels}


def batches(examples: list[Example], size: int, rng: np.random.Generator) -> Iterator[Batch]:
    """One epoch in random order. Sentences of like length share a batch, so that little of it is padding."""
    by_length = sorted((examples[at] for at in rng.permutation(len(examples))), key=lambda pair: len(pair[0]))
    for start in rng.permutation(range(0, len(examples), size)):
        yield padded(by_length[start : start + size])


def accuracy(model: anfora.Model, examples: list[Example], size: int) -> float:
    right = 0
    for batch in batches(examples, size, np.random.default_rng(0)):
        labels = batch.pop("target")
        (logits,) = model(**batch)
        right += int((logits.argmax(axis=1) == labels).sum())
    return right / len(examples)


def fine_tune(arguments: argparse.Namespace) -> None:
    train, dev = read_examples(arguments.train), arguments.dev and read_examples(arguments.dev)
    model = load_model(arguments.seed, arguments.device)
    trainer = anfora.Trainer(model, loss="cross-entropy", optimizer=anfora.optim.AdamW(lr=arguments.lr))
    total = arguments.steps or arguments.epochs * math.ceil(len(train) / arguments.batch_size)
    rng, started = np.random.default_rng(arguments.seed), time.perf_counter()
    while trainer.steps < total:
        for batch in itertools.islice(batches(train, arguments.batch_size, rng), total - trainer.steps):
            # The rate rises over the first tenth of the steps, and then falls to zero.
            done = (trainer.steps + 0.5) / total
            trainer.optimizer.lr = arguments.lr * min(done / 0.1, (1 - done) / 0.9)
            loss = trainer.step(**batch)
            if trainer.steps <= 10 or trainer.steps % 20 == 0:
                seconds = time.perf_counter() - started
                print(f"step {trainer.steps}/{total}  loss {loss:.4f}  {seconds:.1f} s", flush=True)
        if dev:
            print(f"dev accuracy {accuracy(model, dev, arguments.batch_size):.2%}", flush=True)
    if arguments.out:
        model.save(arguments.out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path, nargs="?", help="sentences to measure on after each epoch")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, help="stop after this many steps instead")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="a .safetensors file for the trained weights")
    try:
        fine_tune(parser.parse_args())
    except (anfora.Error, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
