"""Fills fuzz/corpus with files for each target to start from."""

import io
import json
import random
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.case.node import collect_testcases

import anfora

ROOT = Path(__file__).parents[1]
LARGEST = 64_000

# Mutations of bytes seldom make a short number long.
EXTREMES = [0, -1, 3, 10**4, 10**8, 2**31 - 1, 2**40, 2**62, 2**63 - 1, -(2**63)]


def files(*patterns: str) -> Iterator[bytes]:
    return (path.read_bytes() for pattern in patterns for path in ROOT.glob(pattern))


def examples(page: str) -> Iterator[bytes]:
    return (block.partition("\n")[2].encode() for block in (ROOT / page).read_text().split("```")[1::2])


def extreme(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with another value for one size, integer attribute or stored integer."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graph, value = copy.graph, random.choice(EXTREMES)
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    lists = [attribute.ints for attribute in attributes] + [tensor.int64_data for tensor in graph.initializer]
    places = [(numbers.__setitem__, at) for numbers in lists for at in range(len(numbers))]
    places += [(each.__setattr__, "i") for each in attributes if each.type == each.INT]
    dims = [dim for port in graph.input for dim in port.type.tensor_type.shape.dim]
    places += [(dim.__setattr__, "dim_value") for dim in random.sample(dims, min(2, len(dims)))]
    if places:
        change, key = random.choice(places)
        change(key, value)
    return copy


def onnx_models() -> Iterator[bytes]:
    """The onnx package's cases, with small inputs stored so that they decide sizes and are folded."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        for port, value in list(zip(graph.input, case.data_sets[0][0], strict=False))[random.randint(0, 1) :]:
            code, is_array = port.type.tensor_type.elem_type, isinstance(value, np.ndarray | np.generic)
            if code and is_array and value.size <= 100 and value.dtype.kind in "ibf":
                graph.initializer.append(onnx.helper.make_tensor(port.name, code, value.shape, value.ravel()))
        if len(graph.node) <= 8:
            yield case.model.SerializeToString()
            yield from (extreme(case.model).SerializeToString() for _ in range(8))


def tensors() -> Iterator[bytes]:
    arrays = {"x": np.ones((2, 3), np.float32), "y": np.arange(2, dtype=np.uint16)}
    yield safetensors.numpy.save(arrays)
    for array in (*arrays.values(), np.ones((2, 3), ">i8", "F")):
        for save in (np.save, np.savez, np.savez_compressed):
            save(file := io.BytesIO(), array)
            yield file.getvalue()


def unsealed(path: Path) -> bytes:
    """A saved trainer as the target `saved` takes it."""
    with safetensors.safe_open(path, "numpy") as file:
        contents = json.loads(file.metadata()["anfora.contents"])
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    # Hundreds of sums would draw most mutations.
    del contents["progress"]["curve"]["sums"][3:]
    kinds = [[name, f"{array.dtype.kind}{8 * array.itemsize}", array.shape] for name, array in arrays.items()]
    return json.dumps([contents, kinds]).replace('"b8"', '"bool"').encode()


def trainers() -> Iterator[bytes]:
    """The stored files of each version, and one with a loop, LoRA, accumulation and a best validation."""
    yield from (unsealed(path) for path in ROOT.glob("tests/data/saved/v*/*") if path.suffix != ".json")
    with tempfile.TemporaryDirectory() as folder:
        text, saved, x = Path(folder, "model.anf"), Path(folder, "step.anfora"), np.ones((2, 3), np.float32)
        text.write_text(
            "weight w: f32[3, 3] = 1;  fn main(x: f32[n, 3]) {"
            "scan(fn(h: f32[3], row: f32[3]) { (tanh(h + row), h) }, f32[3]{0, 1, 2}, x @ w, carried=1)[1] }"
        )
        trainer = anfora.Trainer(anfora.load(text).with_lora(["w"], rank=1), "mse", accumulate=2)
        trainer.validate([(x, x)])
        trainer.step(x, x)
        trainer.step(x, x)
        trainer.save(saved)
        yield unsealed(saved)


def cases() -> Iterator[bytes]:
    """Each case of the passes' tests, and each function of the operators', as a file of its own."""
    for text in files("crates/passes/tests/ir/*.anf"):
        yield from (re.sub(rb"(?m)^//.*\n", b"", b"//" + case) for case in text.split(b"// case:")[1:])
    for text in files("crates/anfora/tests/compiler/operators.anf"):
        yield from (b"fn " + case for case in text.split(b"\nfn ")[1:])


SEEDS = {
    "anf": [*cases(), *files("examples/**/*.anf"), *examples("docs/language.md")],
    "rules": examples("docs/rules.md"),
    "onnx": onnx_models(),
    "mindir": files("tests/data/mindspore/*.mindir"),
    "ckpt": files("tests/data/mindspore/*.ckpt"),
    "tensors": tensors(),
    "saved": trainers(),
    "table": [b"a,b,y\n1.5,2,cat\n3,4,dog\n", b'sep=;\nTitle\n\n;"a";b\n0;1.234,5;2\n', b"0\t1\n2\t3\n"],
}

random.seed(0)
for target, seeds in SEEDS.items():
    folder = ROOT / "fuzz/corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if len(seed) <= LARGEST:
            (folder / f"{zlib.crc32(seed):08x}").write_bytes(seed)
