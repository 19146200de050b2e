"""`torch.compile` with Anfora as its back end."""

import copy
import importlib.metadata
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch_loops import is_skipped
from torch_support import weighted

import anfora.torch


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend=anfora.torch.backend, **options)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_the_entry_point_is_the_back_end():
    points = importlib.metadata.entry_points(group="torch_dynamo_backends", name="anfora")
    if not points:
        pytest.skip("the package is not installed")
    torch.testing.assert_close(torch.compile(torch.sin, backend="anfora")(torch.ones(2)), torch.ones(2).sin())


def test_each_call_owns_its_saved_values():
    eager = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 5), nn.LayerNorm(5)
    )
    model = copy.deepcopy(eager)
    batches = [(randn(rows, 2, 4, 4), torch.randint(5, (rows,))) for rows in (3, 3, 4, 6)]
    losses = [sum(F.cross_entropy(run(x), y) for x, y in batches) for run in (compiled(model), eager)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(eager), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(compiled(model.eval())(batches[0][0]), eager.eval()(batches[0][0]))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def across_graph_breaks(x, unused, factor):
    y = x * factor
    first, same = y[0], x.view(-1)
    torch._dynamo.graph_break()
    first.mul_(x[1])
    torch._dynamo.graph_break()
    if y.sum() > 0:
        y = y.detach() * y
    return weighted(Doubled.apply(y)) + checkpoint(torch.tanh, same, use_reentrant=False).sum()


def test_graph_breaks_views_and_custom_functions():
    run = compiled(across_graph_breaks)
    for factor in (2.0, -3.0, 0.5):
        x, unused = randn(2, 3, requires_grad=True), randn(1, requires_grad=True)
        results = [function(x, unused, factor) for function in (run, across_graph_breaks)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y, [x, unused], allow_unused=True) for y in results))


def test_the_backward_pass_has_the_mask_of_its_own_call():
    run, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(200, requires_grad=True)
    first, second = run(x), run(x)
    assert not torch.equal(first, second)
    for y in (first, second):
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_second_derivatives():
    x = randn(3, requires_grad=True)
    (slope,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.sin())


def test_an_operator_that_anfora_lacks_runs_in_pytorch():
    x = randn(3, 3)
    with pytest.warns(anfora.torch.PerformanceWarning, match="det"):
        torch.testing.assert_close(compiled(lambda x: torch.linalg.det(x * 2))(x), torch.linalg.det(x * 2))
    with pytest.raises(anfora.Error, match="strict"):
        compiled(lambda x: torch.linalg.det(x), options={"strict": True})(x)


def test_dynamos_table_of_modules_leads_a_step_to_no_other_model():
    torch.compile(torch.sin, backend="eager")(randn(3))
    other = nn.Linear(2, 2)
    other.reduction, is_alive = iter([]), weakref.ref(other)
    step = anfora.torch.compile(lambda x, y: nn.MSELoss()(x, y))
    for x, y in randn(9, 2, 3):
        torch.testing.assert_close(step(x, y), F.mse_loss(x, y))
    del other
    assert is_skipped(step)
    assert is_alive() is None


def test_a_function_that_dynamo_compiles_may_be_called_inside():
    inner = torch.compile(lambda x: x.sin() * 2, backend="eager")
    outer, x = anfora.torch.compile(lambda x: inner(x + 1).sum()), randn(3)
    for _ in range(3):
        torch.testing.assert_close(outer(x), ((x + 1).sin() * 2).sum())
