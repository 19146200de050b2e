"""A head is written in the operators of its model's opset, and ONNX Runtime gives the same outputs."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from test_onnx_files import parsed, saved

import anfora

# The compiler's own cases, which call every operator.
SOURCE = Path(__file__).parents[2] / "crates/anfora/tests/compiler/operators.anf"
CASES = dict(text.split("(", 1) for text in SOURCE.read_text().split("\nfn ")[1:])
USUAL = {
    "curves",
    "gelus",
    "reductions",
    "embedding",
    "dense",
    "softmaxes",
    "attend",
    "norms",
    "convolution",
    "pooling",
}
TYPES = {"f32": "float32", "f64": "float64", "i32": "int32", "i64": "int64", "bool": "bool"}
SPELLINGS = {"f32": "float", "f64": "double"}


@pytest.mark.parametrize("opset", [11, 18])
def test_every_operator_is_written_rightly_or_refused(opset, tmp_path):
    random, written = np.random.default_rng(0), set()
    for name, rest in CASES.items():
        inputs, ports = {}, []
        for port, dtype, sizes in re.findall(r"(\w+): (\w+)(\[.*?\])?", rest.split(")")[0]):
            shape = [int(size) for size in re.findall(r"\d+", sizes)]
            inputs[port] = np.asarray(
                random.uniform(*(-1, 1) if dtype[0] == "f" else (0, 3), shape), TYPES[dtype]
            )
            ports.append(f"{SPELLINGS.get(dtype, TYPES[dtype])}{sizes} {port}")
        text = f"main ({', '.join(ports)}) => (float one) {{ one = Constant<value = float {{1}}>() }}"
        model = anfora.load(saved(parsed(text, opset), tmp_path)).with_head(f"fn main({rest}")
        try:
            model.save(tmp_path / "topped.onnx")
        except anfora.Error as error:
            assert "cannot be written" in str(error)
            continue
        theirs = onnxruntime.InferenceSession(tmp_path / "topped.onnx").run(None, inputs)
        for ours, expected in zip(model.predict(**inputs), theirs, strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=name)
        written.add(name)
    assert written >= USUAL
