"""LoRA over quantised weights: ONNX Runtime's three kinds of file, and torchao's tensors."""

import copy
import re
from functools import partial

import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn
from torch_loops import as_eager, is_skipped
from torchao import quantization as ao

import anfora
import anfora.torch

WIDTHS = {"first": (96, 128), "second": (128, 64)}
ROWS = np.random.default_rng(0).standard_normal((40, 96), np.float32)
TARGETS = np.random.default_rng(1).standard_normal((40, 64), np.float32)


def two_layers(path):
    rng = np.random.default_rng(2)
    weights = {
        f"{name}.weight": rng.standard_normal(shape, np.float32) / 10 for name, shape in WIDTHS.items()
    }
    nodes = [
        helper.make_node("MatMul", ["x", "first.weight"], ["h"], name="/first/MatMul"),
        helper.make_node("Tanh", ["h"], ["t"]),
        helper.make_node("MatMul", ["t", "second.weight"], ["y"], name="/second/MatMul"),
    ]
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", w]) for n, w in (("x", 96), ("y", 64))
    )
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def in_blocks(source, path, **settings):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), **{"block_size": 32, **settings})
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def static(source, path, **settings):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": ROWS}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, path, Reader(), op_types_to_quantize=["MatMul"], **settings)


QUANTISERS = {
    "dynamic": partial(quantization.quantize_dynamic, reduce_range=True),
    "dynamic per channel": partial(quantization.quantize_dynamic, per_channel=True, reduce_range=True),
    "static": static,
    "static per channel": partial(static, per_channel=True),
    "4 bits": partial(in_blocks, is_symmetric=True),
    "4 bits with zero points": in_blocks,
    "4 bits in ragged blocks": partial(in_blocks, block_size=64),
    "2 bits": partial(in_blocks, bits=2),
    "8 bits": partial(in_blocks, bits=8),
    "4 bits as QDQ": partial(in_blocks, quant_format=quantization.QuantFormat.QDQ),
}


@pytest.fixture(params=QUANTISERS)
def quantised(request, tmp_path):
    QUANTISERS[request.param](two_layers(tmp_path / "floats.onnx"), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def in_onnx_runtime(path, outputs=()):
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": ROWS})


def assert_same(found, expected):
    """Rounding may carry the odd activation over to the next level."""
    assert np.median(abs(found - expected)) < 1e-5
    assert abs(found - expected).max() < 0.05


def test_lora_trains_and_the_written_file_gives_the_same(quantised, tmp_path):
    base = anfora.load(quantised)
    assert_same(*base(ROWS), in_onnx_runtime(quantised)[0])
    model = base.with_lora("*", rank=8)
    trainer = anfora.Trainer(model, "mse", anfora.optim.Adam(lr=0.02))
    losses = [trainer.step(ROWS, TARGETS) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    assert len(model.weights) == 4
    for _ in range(2):
        model.save(tmp_path / "tuned.onnx")
        assert_same(*model(ROWS), in_onnx_runtime(tmp_path / "tuned.onnx")[0])
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    trainer.save(tmp_path / "run.anfora")
    anfora.load(tmp_path / "run.anfora").save(tmp_path / "again.onnx", original=quantised)
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "tuned.onnx").read_bytes()


def test_the_gradient_passes_through_to_the_layer_below(quantised):
    """It is that of the model in floats, but for the error of quantisation."""
    found = []
    for path in (quantised, quantised.with_name("floats.onnx")):
        model = anfora.load(path).with_lora("first", rank=8)
        [a], [b] = ([name for name in model.weights if name.endswith(part)] for part in ("_a", "_b"))
        model.weights[a] = np.eye(8, 96, dtype=np.float32)
        anfora.Trainer(model, "mse", anfora.optim.SGD(lr=1)).step(ROWS, TARGETS)
        found.append(torch.tensor(model.weights[b]).flatten())
    is_coarse = any(x.name == "bits" and x.i == 2 for x in onnx.load(quantised).graph.node[0].attribute)
    assert (found[0] - found[1]).norm() / found[1].norm() < (0.8 if is_coarse else 0.2)


def to_nf4(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)


TORCHAO = {
    "int8": partial(ao.quantize_, config=ao.Int8WeightOnlyConfig()),
    "int8 in groups": partial(ao.quantize_, config=ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
    "int4": partial(ao.quantize_, config=ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "nf4": to_nf4,
}


@pytest.mark.parametrize("kind", TORCHAO)
@pytest.mark.parametrize("whole", [True, False])
@as_eager
def test_torchao(lib, kind, whole):
    config = hf.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2
    )
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(r=2, init_lora_weights=False))
    frozen = (x for x in model.modules() if isinstance(x, nn.Linear) and not x.weight.requires_grad)
    TORCHAO[kind](nn.ModuleList(frozen))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, lr=0.1), []
    step = lib.train_step(model, optimizer, lambda m, ids: m(ids, labels=ids).loss, strict=True)
    module = None if whole else lib.compile(model, strict=True)
    for ids in torch.randint(64, (6, 2, 9)):
        if whole:
            losses.append(step(ids))
        else:
            optimizer.zero_grad()
            losses.append(module(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
    assert not whole or is_skipped(step)
    return losses, trained


@pytest.mark.parametrize("kind", TORCHAO)
def test_the_floats_are_never_kept(kind):
    # A block follows the second-level cache, so a weight must be several times the largest of those.
    width, layers = 2048, 3
    model = nn.Sequential(nn.Linear(8, width), *(nn.Linear(width, width) for _ in range(layers)))
    TORCHAO[kind](model[1:].requires_grad_(False))
    eager, x = copy.deepcopy(model), torch.randn(16, 8)
    step = anfora.torch.train_step(
        model, torch.optim.SGD(model[0].parameters(), lr=1), lambda m, x: m(x).sum()
    )
    assert step.peak_memory(x) < 4 * width * width / 2
    torch.testing.assert_close(step(x), eager(x).sum(), rtol=1e-4, atol=1e-4)
    compiled = anfora.torch.compile(model)._compiled_call_impl
    model(x).sum().backward()
    assert sum(len(slab.memory) for slab in compiled._cache.slabs._slabs) < width * width / 2
    assert compiled.peak_memory(x) < 4 * width * width / 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_are_read_wherever_they_start(dtype):
    memory = torch.randint(256, (100,)).to(dtype)
    step = anfora.torch.compile(lambda x: F.relu(x.float() - 3) + (x >> 2), strict=True)
    for start in (0, 1, 4, 2, 7):
        for x in (memory[start:][:48].view(6, 8), memory[start:][:48].view(6, 8).T):
            torch.testing.assert_close(step(x), F.relu(x.float() - 3) + (x >> 2))


def test_the_page_of_a_step_with_packed_bytes_has_the_peak():
    step = anfora.torch.compile(lambda x, w: x @ w.float(), strict=True)
    page = step.explain(torch.randn(4, 8), torch.ones(8, 16, dtype=torch.int8)).html()
    assert float(re.search(r'"peak":([^,]*)', page)[1]) > 0


def test_the_methods_of_a_quantised_weight_work():
    layer = nn.Linear(8, 8).requires_grad_(False)
    ao.quantize_(layer, ao.Int8WeightOnlyConfig())

    def apply(x):
        return x * layer.weight.detach().dequantize()[0] * layer.weight.numel() + layer.weight.dim()

    torch.testing.assert_close(anfora.torch.compile(apply)(torch.ones(8)), apply(torch.ones(8)))
