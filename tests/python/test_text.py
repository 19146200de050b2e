"""Tables of text from the command, against the tokenizers package, PyTorch and ONNX Runtime."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from test_cli import anfora, in_a_new_folder, metrics  # noqa: F401
from test_model_files import rows_of, table
from test_onnx_files import parsed
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SUBJECTS = ["The film", "its cast", 'the "second half", sadly,', "=every scene", "the café's music"]
VERDICTS = {"dull": "bad", "a delight": "good", "far too long; far too loud": "bad", "warm and wise": "good"}
TEXTS, KINDS = zip(
    *(
        (f"{what} is {verdict}", kind)
        for what, (verdict, kind) in itertools.product(SUBJECTS, VERDICTS.items())
    ),
    strict=True,
)
LABELS = torch.tensor([int(kind == "good") for kind in KINDS])
RNG = np.random.default_rng(0)


def encoded(tokenizer, texts):
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(texts))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def logits_of(path, tokenizer, texts):
    return torch.tensor(onnxruntime.InferenceSession(path).run(None, encoded(tokenizer, texts))[0])


@pytest.fixture
def tokenizer():
    """It also leaves a small encoder for it in m.onnx."""
    words = sorted({word for text in TEXTS for word, _ in pre_tokenizers.Whitespace().pre_tokenize_str(text)})
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[SEP]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B:1", [("[SEP]", 2)])
    tokenizer.save("tokenizer.json")
    text = """
        main (int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids)
        => (float[n, t, 8] y) {
          a = Gather(words, input_ids)  b = Gather(segments, token_type_ids)  h = Add(a, b)  y = Tanh(h)
        }
    """
    onnx.save(
        parsed(text, words=RNG.normal(size=(len(vocabulary), 8)), segments=RNG.normal(size=(2, 8))), "m.onnx"
    )
    return tokenizer


def test_a_published_encoder_becomes_a_classifier_for_onnxruntime():
    model, vocabulary = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    )
    table("reviews.csv", "review,label", TEXTS, KINDS)
    table("new.csv", "review", TEXTS)
    options = "--data reviews.csv --target label --new-head --steps 8 --out run"
    assert "0.00005" in anfora("train", Path(model), "--tokenizer", Path(vocabulary), options)
    anfora("run run/model.onnx --inputs new.csv --outputs predictions.csv")
    rows, logits = (
        rows_of("predictions.csv"),
        logits_of("run/model.onnx", Tokenizer.from_file(vocabulary), TEXTS),
    )
    assert [row["review"] for row in rows] == [f"'{text}" if text[0] == "=" else text for text in TEXTS]
    assert tuple(row["prediction"] for row in rows) == KINDS
    np.testing.assert_allclose(
        [float(row["probability_good"]) for row in rows], logits.softmax(1)[:, 1], atol=1e-5
    )


def test_the_form_of_a_table_of_text_does_not_count(tokenizer):
    table("plain.csv", "text,label", TEXTS, KINDS)
    pairs = list(zip(TEXTS, KINDS, strict=True))
    with open("excel.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Label", "Text"), (), *(pair[::-1] for pair in pairs)])
    with open("titled.csv", "w", newline="") as file:
        csv.writer(file).writerows([("Reviews of May",), (), ("text", "label"), *pairs])
    Path("bare.tsv").write_text("".join(f"{text}\t{int(kind == 'good')}\n" for text, kind in pairs))
    Path("lines.jsonl").write_text(
        "\n".join(json.dumps({"label": kind + " " * (len(text) % 2), "text": text}) for text, kind in pairs)
    )

    def losses(data):
        anfora(
            "train m.onnx --tokenizer tokenizer.json --new-head --batch-size 7 --out run --overwrite --data",
            data,
        )
        return [line["loss"] for line in metrics()]

    expected = losses("plain.csv")
    for data in ("excel.csv", "titled.csv", "bare.tsv", "lines.jsonl"):
        assert losses(data) == expected, data


def test_a_pair_is_cut_and_pooled_over_its_mask(tokenizer):
    table("pairs.csv", "id,first,second,label", range(len(TEXTS)), TEXTS, TEXTS[::-1], KINDS)
    said = anfora(
        "train m.onnx --tokenizer tokenizer.json --data pairs.csv --features first,second --new-head",
        "--validation pairs.csv --max-length 17 --lr 0.1 --batch-size 3 --out run",
    )
    assert "rows are cut to 17 tokens" in said
    tokenizer.enable_truncation(17)
    inputs = encoded(tokenizer, zip(TEXTS, TEXTS[::-1], strict=True))
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("run/model.onnx").graph.initializer}
    mask = inputs["attention_mask"][..., None]
    hidden = np.tanh(stored["words"][inputs["input_ids"]] + stored["segments"][inputs["token_type_ids"]])
    logits = (hidden * mask).sum(1) / mask.sum(1) @ stored["classifier.weight"].T + stored["classifier.bias"]
    assert metrics()[-1]["validation_loss"] == pytest.approx(
        F.cross_entropy(torch.tensor(logits), LABELS).item(), 1e-5
    )
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("run/model.onnx").run(None, inputs)[0], logits, atol=1e-5
    )


@pytest.mark.parametrize("reverse", [0, 1])
def test_without_a_target_only_a_causal_model_learns_the_next_token(reverse, tokenizer):
    size = tokenizer.get_vocab_size()
    text = f"""
        main (int64[n, t] input_ids) => (float[n, t, {size}] y) <int64 time = {{1}}> {{
          e = Gather(words, input_ids)  y = CumSum<reverse = {reverse}>(e, time)
        }}
    """
    words = torch.tensor(RNG.normal(size=(size, size))).float()
    onnx.save(parsed(text, words=words), "lm.onnx")
    Path("lines.txt").write_text("\n".join(TEXTS))
    said = anfora("train lm.onnx --tokenizer tokenizer.json --data lines.txt --out run", code=reverse)
    if reverse:
        assert "it looks at later tokens" in said
        return
    ids, mask, _ = map(torch.tensor, encoded(tokenizer, TEXTS).values())
    expected = F.cross_entropy(words[ids].cumsum(1)[:, :-1].mT, ids.masked_fill(mask == 0, -100)[:, 1:])
    assert metrics()[0]["loss"] == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("d.csv", "text,label\ndull,bad\n,good\n", "d.csv, row 3, column 1 (`text`): the cell is empty"),
        (
            "d.csv",
            'text,label\ndull,bad\n"so dull,bad\nwise,good\nwarm,good\n',
            "row 3 has a cell that starts with a quot",
        ),
        ("d.csv", "text,label\ndull,bad\nwarm, wise,good\nwise,good\n", "row 3 has 3 cells"),
        (
            "d.csv",
            "who,text,label\nal,dull,bad\ned,wise,good\n",
            "name the column of text, or a pair, with --features",
        ),
        ("d.jsonl", '{"text": "dull", "label": "bad"}\n{"text": "wise"\n', "row 2 is not one JSON object"),
        ("tokenizer.json", "[PAD]\n[UNK]\n", "tokenizer.json: it is not a tokenizer.json"),
    ],
)
def test_bad_text_is_named_and_leaves_nothing(name, contents, message, tokenizer):
    table("d.csv", "text,label", TEXTS, KINDS)
    Path(name).write_text(contents)
    data = name if name.startswith("d.") else "d.csv"
    assert message in anfora(
        "train m.onnx --tokenizer tokenizer.json --new-head --out run --data", data, code=1
    )
    assert not Path("run").exists()
