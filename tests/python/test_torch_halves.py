"""Operators on 16-bit floats must be about as close to the f64 result as eager PyTorch is."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import report_of

from anfora.torch import compile, eval_step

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
