"""Fine-tunes a pretrained encoder with Hugging Face's Trainer, with `anfora.torch.compile` and without.

    python examples/pytorch/trainer_sst2.py TRAIN.tsv DEV.tsv

Each line of the files is a sentence, a tab, and 0 or 1, as in the binary Stanford Sentiment Treebank
(Socher et al., 2013). Needs `transformers` and `accelerate`, and downloads the model from Hugging Face.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def fine_tune(args: argparse.Namespace, engine: str) -> float:
    """Gives the accuracy on the second file."""
    import transformers as hf

    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    if engine == "anfora":
        import anfora.torch

        anfora.torch.compile(model)

    def examples(path: Path) -> list[dict[str, Any]]:
        rows = (line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines())
        return [{**tokenizer(text, truncation=True), "label": int(label)} for text, label in rows]

    def accuracy(found: hf.EvalPrediction) -> dict[str, float]:
        return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}

    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder, per_device_train_batch_size=32, per_device_eval_batch_size=32, learning_rate=1e-4,
            num_train_epochs=args.epochs, logging_steps=50, save_strategy="no", report_to=[],
        )  # fmt: skip
        trainer = hf.Trainer(
            model, settings, train_dataset=examples(args.train), processing_class=tokenizer,
            compute_metrics=accuracy,
        )  # fmt: skip
        trainer.train()
        return trainer.evaluate(examples(args.dev))["eval_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--engines", nargs="+", choices=["anfora", "eager"], default=["anfora", "eager"])
    args, rows = parser.parse_args(), []
    for engine in args.engines:
        # In a process of its own, so that each time includes imports, loading and compiling.
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            accuracy = process.submit(fine_tune, args, engine).result()
        rows.append(f"{engine:8} {accuracy:8.1%} {time.perf_counter() - start:8.1f}")
    print(f"\n{'':8} {'accuracy':>8} {'seconds':>8}", *rows, sep="\n")


if __name__ == "__main__":
    main()
