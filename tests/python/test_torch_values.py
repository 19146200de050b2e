"""Python code that reads the values of tensors."""

import pytest
import torch
from torch import nn, randn, tensor
from torch_support import Twins, holding, weighted

import anfora


def scaled_by_a_written_copy(m, x, labels):
    copy = labels.clone()
    copy[:2].add_(1)
    return weighted(m(x)) * int(copy.max())


LOSSES = {
    "branch": lambda m, x, labels: weighted(m(x).sin() if (labels < 0).any() else m(x)),
    "equal": lambda m, x, labels: weighted(m(x)) * (1 + torch.equal(labels, labels.abs())),
    "list": lambda m, x, labels: weighted(m(x)[labels[:2].tolist()]),
    "write": scaled_by_a_written_copy,
    "mask": lambda m, x, labels: weighted(m(x)[labels >= 0]),
    "mask of two axes": lambda m, x, labels: weighted(m(x)[labels[:, None] >= torch.arange(2)]),
    "mask after a slice": lambda m, x, labels: weighted(m(x).T[:, labels >= 0]),
    "masked_select": lambda m, x, labels: weighted(m(x).masked_select(labels[:, None] > 0)),
    "nonzero": lambda m, x, labels: weighted(m(x)[torch.where(labels + 1)[0]]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_value_gets_its_own_result(name):
    torch.manual_seed(0)
    twins = Twins(nn.Linear(3, 2), LOSSES[name], strict=True)
    for labels in ([0, 1, 1], [1, -1, 0], [-1, 2, 0], [0, 1, 1], [-1, -1, -1], [1, 0, 1, 1]):
        twins.train(randn(len(labels), 3), tensor(labels))


def test_a_mask_that_is_all_true_needs_no_capture_for_each_size():
    twins = Twins(nn.Linear(3, 2), LOSSES["mask"])
    for rows in (2, 3, 5, 4):
        twins.train(randn(rows, 3), torch.randint(2, (rows,)))
    assert twins.step.captures == 2


def test_a_step_that_branches_in_python_is_not_exported(tmp_path):
    twins = Twins(nn.Linear(3, 2), LOSSES["branch"]).train(randn(2, 3), tensor([0, 1]))
    with pytest.raises(anfora.Error, match="cannot be exported"):
        twins.step.export(tmp_path / "step.anfora")


def test_a_value_that_keeps_changing_compiles_twice():
    twins = Twins(nn.Linear(3, 2), lambda m, x, count: weighted(m(x)) / count.item())
    for count in range(1, 20):
        twins.train(randn(2, 3), tensor(count))
    assert twins.step.captures == 2


@pytest.mark.parametrize(
    "condition",
    [
        lambda m, x, labels: x.sum() > labels.sum(),
        lambda m, x, labels: m.w.argmax() == labels[0],
        lambda m, x, labels: m.count + labels[0] > 0,
        lambda m, x, labels: labels.clone().copy_(x).any(),
    ],
)
def test_a_branch_on_any_value(condition):
    def loss(m, *batch):
        m.count.sub_(1)
        return m.w.sum() * (2 if condition(m, *batch) else 1)

    twins = Twins(holding({"count": tensor(6)}, w=randn(2)), loss, strict=True)
    for at in range(10):
        twins.train(torch.full((2,), float(at > 5)), tensor([0, 1]))


@pytest.mark.parametrize(
    "is_bad",
    [
        lambda y: not torch.isfinite(y).all(),
        lambda y: y.isinf().any() or y.isnan().any(),
        lambda y: (y.isnan() | ~y.isfinite()).any(),
    ],
)
def test_a_guard_against_nan_takes_its_branch(is_bad):
    twins = Twins(nn.Linear(3, 2), lambda m, x: weighted(m.bias * 2 if is_bad(m(x)) else m(x)), strict=True)
    twins.train(randn(2, 3), steps=4).train(torch.full((2, 3), torch.nan)).train(randn(4, 3), steps=2)


def test_a_guard_is_not_lost_where_no_tensor_is_returned():
    is_nan = anfora.torch.eval_step(nn.Identity(), lambda _, x: x.isnan().any().item())
    values = [1.0, 2.0, 3.0, 4.0, torch.nan, 5.0]
    assert [is_nan(tensor([value])) for value in values] == [False] * 4 + [True, False]
