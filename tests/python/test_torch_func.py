"""`torch.func.grad` inside a compiled call, against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn, randn
from torch.func import functional_call, grad, grad_and_value
from torch_support import Twins, holding, report_of, weighted

from anfora.torch import compile, eval_step


def energy(w, x, power=2):
    return ((x @ w).tanh() ** power).sum()


def adapted(m, x):
    """One inner step of meta-learning."""
    parameters = dict(m.layer.named_parameters())
    gradients = grad(lambda p: functional_call(m.layer, p, (x,)).sin().mean())(parameters)
    return functional_call(m.layer, {k: p - 0.3 * gradients[k] for k, p in parameters.items()}, (x,))


def with_aux(m, x):
    dx, (y, hidden) = grad_and_value(lambda x: ((h := x @ m.w).sin().sum(), h.cos()), has_aux=True)(x)
    return weighted(dx) + y + weighted(hidden)


def with_autograd_inside(m, x):
    def penalty(x):
        (dh,) = torch.autograd.grad(energy(m.w, hidden := x.sin()), hidden, create_graph=True)
        return dh.square().sum()

    return grad(penalty)(x) / 10


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(context, inputs, _):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, dy):
        return 3 * context.saved_tensors[0] ** 2 * dy


FUNCTIONS = {
    "partial": lambda m, x: grad(partial(energy, m.w))(x),
    "partial by keyword": lambda m, x: grad(partial(energy, x=x, power=3))(m.w),
    "closure": lambda m, x: grad(lambda x: m.layer(x).sin().sum())(x),
    "argument that is also captured": lambda m, x: grad(lambda w: (w * m.w.sin() * w).sum())(m.w),
    "one tensor twice": lambda m, x: torch.cat(grad(lambda a, b: (a * b * b).sum(), (1, 0))(m.w, m.w)),
    "last position": lambda m, x: grad(energy, -1)(m.w, x),
    "unused argument": lambda m, x: grad(lambda _: m.w.sum())(x) + x @ m.w,
    "identity": lambda m, x: grad(lambda y: y)(m.w.sum()) * m.w,
    "nested": lambda m, x: grad(lambda x: grad(partial(energy, m.w))(x).square().sum())(x) / 10,
    "dictionary": adapted,
    "autograd inside": with_autograd_inside,
    "value and aux": with_aux,
    "custom function before": lambda m, x: grad(partial(energy, m.w))(Cube.apply(m.layer(x))),
}


def model():
    torch.manual_seed(0)
    return holding(w=randn(3, 3) / 2, layer=nn.Linear(3, 3))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_training_through_a_gradient(name):
    twins = Twins(model(), lambda m, x: weighted(FUNCTIONS[name](m, x)) / 4, strict=True)
    for rows in (4, 4, 4, 5):
        twins.train(randn(rows, 3))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_under_no_grad(name):
    m, x = model(), randn(4, 3)
    found = eval_step(m, FUNCTIONS[name], strict=True)(x)
    with torch.no_grad():
        torch.testing.assert_close(found, FUNCTIONS[name](m, x))


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: grad(lambda x: Cube.apply(x @ m.w).sum())(x) / 10,
        lambda m, x: grad(lambda x: energy(m.w, x) * x.sum().detach().tolist())(x),
        lambda m, x: grad(lambda x: torch.vmap(m.layer)(x).sin().sum())(x),
    ],
)
def test_functions_that_need_pytorch(function):
    Twins(model(), lambda m, x: weighted(function(m, x)) / 4).train(randn(4, 3), steps=3)


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_result_requires_a_gradient_only_through_outer_tensors(is_tracked, reads):
    w, x = randn(3, 3, requires_grad=is_tracked), randn(4, 3)
    function = grad_and_value(lambda x: energy(w, x) * (len(x.tolist()) if reads else 1))
    for found, expected in zip(compile(function)(x), function(x), strict=True):
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad == is_tracked


def test_dropout_draws_one_mask_for_the_value_and_the_gradient():
    function = grad_and_value(lambda x: (nn.functional.dropout(x) * scale).sum())
    x, scale = randn(64), randn(64)
    dx, y = compile(function, strict=True)(x)
    assert 0 < dx.count_nonzero() < 64
    torch.testing.assert_close(y, (dx * x).sum())


def test_a_result_that_is_no_scalar_is_refused():
    with pytest.raises(RuntimeError, match="scalar"):
        compile(grad(torch.sin))(randn(3))


@pytest.mark.parametrize("disable", [[], ["grad_partial_transform"]])
def test_the_pass_resolves_the_closure(disable):
    twins = Twins(model(), lambda m, x: weighted(FUNCTIONS["partial"](m, x)), strict=True, disable=disable)
    passes = report_of(twins.train(randn(4, 3)).step.explain(randn(4, 3)))["passes"]
    firings = [dict(each["firings"]) for each in passes if each["name"] == "grad_partial_transform"]
    assert sum(map(bool, firings)) == (not disable)
