"""Operators on 16-bit floats must be about as close to the f64 result as eager PyTorch is."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch_support import report_of

from anfora.torch import compile, eval_step, train_step

# Those with large values would overflow in f16 if a step inside the operator were rounded to it.
CASES = {
    "linear": (F.linear, [(32, 64), (48, 64), (48,)]),
    "addmm": (torch.addmm, [(48,), (32, 64), (64, 48)]),
    "scaled baddbmm": (
        lambda c, a, b: c.baddbmm(a * 99, b * 99, alpha=1e-4),
        [(2, 8, 8), (2, 8, 64), (2, 64, 8)],
    ),
    "convolution": (F.conv2d, [(2, 8, 10, 10), (8, 8, 3, 3), (8,)]),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 32, 16)] * 3),
    "attention with large scores": (
        lambda q, k, v: F.scaled_dot_product_attention(q * 128, k * 128, v, scale=2**-16),
        [(2, 2, 32, 16)] * 3,
    ),
    "softmax": (lambda x: (x * 4).softmax(-1), [(8, 300)]),
    "log_softmax": (lambda x: (x * 4).log_softmax(-1), [(8, 300)]),
    "gelu": (F.gelu, [(999,)]),
    "silu": (F.silu, [(999,)]),
    "sigmoid": (torch.sigmoid, [(999,)]),
    "tanh": (torch.tanh, [(999,)]),
    "division": (lambda a, b: a / (b + 400), [(999,), (999,)]),
    "mean": (lambda x: (x + 100).mean(-1), [(64, 1000)]),
    "cumsum": (lambda x: x.cumsum(0), [(999,)]),
    "layer_norm": (lambda x: F.layer_norm(x + 9, (64,)), [(8, 64)]),
    "rms_norm": (lambda x: F.rms_norm(x * 300, (64,), eps=1e-6), [(8, 64)]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_errors_are_within_twice_those_of_eager(name, dtype):
    function, shapes = CASES[name]

    def run(_, dy, *inputs):
        with torch.enable_grad():
            variables = [x.detach().requires_grad_() for x in inputs]
            y = function(*variables)
            return y.detach(), *torch.autograd.grad(y, variables, dy)

    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    inputs.insert(0, torch.randn_like(function(*inputs)))
    found, eager = eval_step(nn.Module(), run, strict=True)(*inputs), run(None, *inputs)
    for ours, theirs, exact in zip(found, eager, run(None, *(x.double() for x in inputs)), strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("name", ["linear", "addmm", "convolution"])
def test_the_importer_leaves_the_precision_of_matmuls_to_the_compiler(name):
    function, shapes = CASES[name]
    explanation = compile(function).explain(*(torch.randn(shape).bfloat16() for shape in shapes))
    imported = report_of(explanation)["texts"][0]
    assert re.search(r": bf16\[[^]]*\] = (linear|conv)\(", imported)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes
    )
    return LlamaForCausalLM(config), lambda m, ids: m(ids, labels=ids).loss, torch.randint(300, (4, 70))


def convolutions():
    layers = [
        nn.Conv2d(3, 16, 3, 2),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.SiLU(),
    ]
    model = nn.Sequential(*layers, nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Conv2d(16, 8, 1), nn.AvgPool2d(2))
    return model, lambda m, x: m(x.to(m[0].weight.dtype)).float().square().mean(), torch.randn(4, 3, 33, 33)


def recurrence():
    def loss(m, x):
        return m(x.to(m.weight_hh_l0.dtype))[0].float().sin().mean()

    return nn.GRU(20, 24), loss, torch.randn(9, 8, 20)


def gradients(model, loss, batch):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss(model, batch), list(model.parameters()))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("make", [llama, convolutions, recurrence])
def test_a_models_gradients_are_as_accurate_as_eagers_at_any_thread_count(make, autocasts, dtype):
    torch.manual_seed(0)
    model, loss, batch = make()
    model = model if autocasts else model.to(dtype)
    exact = gradients(copy.deepcopy(model).double(), loss, batch)
    loss = torch.autocast("cpu", dtype, enabled=autocasts)(loss)
    eager, found, threads = gradients(model, loss, batch), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(compile(lambda x: gradients(model, loss, x), strict=True)(batch))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    assert found[0].dtype == eager.dtype
    assert (found[0] - exact).norm() <= 1.25 * (eager - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["linear", "convolution", "attention"])
def test_a_weight_that_is_rounded_and_widened_again_stays_rounded(name, dtype):
    shapes = {"linear": [(64, 64)] * 2, "convolution": [(2, 16, 8, 8), (32, 16, 1, 1)]}
    operands = [torch.randn(shape) for shape in shapes.get(name, CASES[name][1])]

    def function(*operands):
        return CASES[name][0](*(x.to(dtype).float() for x in operands))

    torch.testing.assert_close(
        compile(function, strict=True)(*operands), function(*operands), atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("a GPU"))])
def test_a_scaler_skips_the_steps_that_overflow_in_f16(device):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**22)

        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        step, scales = wrap(step), []
        for _ in range(10):
            step(torch.randn(8, 20).to(device), torch.randint(4, (8,)).to(device))
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    (scales, weights), (expected_scales, expected) = run(compile), run(lambda step: step)
    assert scales == expected_scales
    assert 2 < len(set(scales)) < 10
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(64, 64), (4096, 64)),
        (lambda: nn.Conv2d(64, 64, 3, padding=1, groups=64), (4, 64, 32, 32)),
        (lambda: nn.Conv1d(64, 64, 31, groups=64), (4, 64, 1024)),
    ],
)
def test_activations_are_saved_in_16_bits(make, shape):
    layers = [layer for _ in range(8) for layer in (make(), nn.GELU())]
    model, x = nn.Sequential(*layers), torch.randn(shape)

    def peak(autocasts):
        loss = torch.autocast("cpu", torch.bfloat16, enabled=autocasts)(lambda m, x: m(x).sum())
        return train_step(model, torch.optim.SGD(model.parameters()), loss, disable=["blocks"]).peak_memory(x)

    assert peak(True) < 0.6 * peak(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_linear_layer_rounds_once_after_its_bias(autocasts, dtype):
    """Small integers make every sum exact in f32, so eager's result is the only right one."""
    x, weight, bias = (torch.randint(-60, 61, shape).float() for shape in [(3, 20, 9), (48, 9), (48,)])
    operands = [operand if autocasts else operand.to(dtype) for operand in (x, weight, bias)]
    function = torch.autocast("cpu", dtype, enabled=autocasts)(lambda *operands: F.linear(*operands))
    assert torch.equal(compile(function, strict=True)(*operands), F.linear(x, weight, bias).to(dtype))


RECURRENT = {
    "lstm": (lambda: nn.LSTM(20, 24, 2, bidirectional=True), lambda x: x),
    "projected": (lambda: nn.LSTM(20, 24, proj_size=16), lambda x: x),
    "packed": (lambda: nn.LSTM(20, 24), lambda x: pack_padded_sequence(x, [9, 9, 8, 7, 5, 5, 2, 1])),
    "gru": (lambda: nn.GRU(20, 24, 2), lambda x: x),
    "tanh": (lambda: nn.RNN(20, 24), lambda x: x),
    "lstm cell": (lambda: nn.LSTMCell(20, 24), lambda x: x[0]),
    "gru cell": (lambda: nn.GRUCell(20, 24), lambda x: x[0]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_under_autocast_have_eagers_types_and_accuracy(name, given):
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            results = [y for y in tree_leaves(model(prepare(x))) if y is not None and y.is_floating_point()]
        loss = sum(y.double().sin().sum() for y in results)
        return [y.detach() for y in results], torch.autograd.grad(loss, list(model.parameters()))

    torch.manual_seed(0)
    make, prepare = RECURRENT[name]
    model, x = make(), torch.randn(9, 8, 20).to(given)
    # oneDNN's LSTM needs a processor with a unit for bf16, and then gives all its results in that type.
    is_fused = name == "lstm"
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        exact, eager = run(copy.deepcopy(model).double(), x.double()), run(model, x)
    found = compile(lambda x: run(model, x), strict=True)(x)
    assert [y.dtype for y in found[0]] == [torch.bfloat16 if is_fused else y.dtype for y in eager[0]]
    eager = [y.to(ours.dtype) for y, ours in zip(eager[0], found[0], strict=True)], eager[1]
    for sides in zip(found, eager, exact, strict=True):
        ours, theirs, right = (torch.cat([y.double().flatten() for y in side]) for side in sides)
        assert (ours - right).norm() <= 1.25 * (theirs - right).norm()


def test_a_recurrent_layer_mixes_types_only_under_autocast():
    cell, x, state = nn.GRUCell(4, 4).bfloat16(), torch.ones(2, 4).bfloat16(), torch.ones(2, 4)
    for function in (cell, compile(lambda *inputs: cell(*inputs))):
        with pytest.raises(RuntimeError, match="dtype"):
            function(x, state)
