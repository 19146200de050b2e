"""Sizes that come from data, branches and loops, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.utils import rnn

import anfora
import anfora.torch


def trained(model, loss_fn, batches, settled_after=3, strict=True):
    """Asserts that a step gives eager's losses and weights, and compiles only in its first few calls."""
    twin = copy.deepcopy(model)
    optimizer, other = (torch.optim.SGD(m.parameters(), 0.01) for m in (model, twin))
    step = anfora.torch.train_step(model, optimizer, loss_fn, strict=strict)
    for at, batch in enumerate(batches):
        captures = step.captures
        other.zero_grad()
        (expected := loss_fn(twin, *batch)).backward()
        other.step()
        torch.testing.assert_close(step(*batch), expected.detach(), rtol=1e-4, atol=1e-5, equal_nan=True)
        assert at < settled_after or step.captures == captures, f"call {at} has compiled"
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    return step


def labelled(rows, kept):
    """Labels up to 4 in `kept` of the rows, and -1 in the others."""
    labels = torch.where(torch.randperm(rows) < kept, torch.randint(2 + kept % 4, (rows,)), -1)
    return torch.randn(rows, 6), labels


def weighted(x):
    return (x.flatten() * torch.arange(x.numel()).cos()).sin().sum()


def assigned(m, x, labels):
    h = x.clone()
    h[labels >= 0] = m(x[labels >= 0])
    return weighted(h)


def by_unique(m, x, labels):
    values, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(values.shape[0], 6).index_add(0, inverse, m(x)) / counts[:, None]
    return weighted(means * values[:, None])


def by_unique_rows(m, x, labels):
    rows, inverse = torch.stack([labels % 2, labels // 2], 1).unique(dim=0, return_inverse=True)
    return weighted(m(x) * inverse[:, None]) + weighted(rows.float())


def by_runs(m, x, labels):
    values, counts = (labels >= 0).long().unique_consecutive(return_counts=True)
    return weighted(m(x)[counts.cumsum(0) - 1] * (values[:, None] + 1))


SELECTIONS = {
    "rows": lambda m, x, labels: F.cross_entropy(m(x[labels >= 0]), labels[labels >= 0], reduction="sum"),
    "elements": lambda m, x, labels: weighted(m(x).masked_select((labels >= 0)[:, None] & (x > -1))),
    "two axes": lambda m, x, labels: weighted(m(x)[(labels >= 0)[:, None] & (x < 1)]),
    "columns": lambda m, x, labels: weighted(m(x).T[:, labels >= 0].softmax(-1)),
    "computed mask": lambda m, x, labels: weighted((h := m(x))[(h[:, 0] > -1) & (labels >= 0)]),
    "nonzero": lambda m, x, labels: weighted(m(x)[(labels + 1).nonzero()[:, 0]].cumsum(0) / 4),
    "where": lambda m, x, labels: weighted(m(x)[torch.where((labels[:, None] >= 0) & (x > 0))].sort().values),
    "both parts": lambda m, x, labels: weighted(torch.cat([m(x[labels >= 0]), x[labels < 0]]) * x),
    "nested": lambda m, x, labels: weighted((h := m(x[labels >= 0]))[h[:, 1] < 1]),
    "assignment": assigned,
    "repeats": lambda m, x, labels: weighted(m(x).repeat_interleave((labels >= 0) * (labels % 2 + 1), 0)),
    "unique": by_unique,
    "unique rows": by_unique_rows,
    "runs": by_runs,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_program_serves_every_count(name):
    batches = [labelled(24, kept) for kept in (20, 9, 14, 0, 24, 17, 2, 1)]
    # PyTorch asks whether the values of an assignment have one row.
    trained(nn.Linear(6, 6), SELECTIONS[name], batches[: -1 if name == "assignment" else None], 2)


@pytest.mark.parametrize("name", ["rows", "computed mask", "unique"])
def test_the_inputs_may_vary_too(name):
    batches = [
        labelled(rows, rows * kept // 4)
        for rows, kept in zip(range(20, 44, 2), [3, 2, 4, 0] * 3, strict=True)
    ]
    trained(nn.Linear(6, 6), SELECTIONS[name], batches, settled_after=2)


def test_a_count_that_outgrows_its_room_gets_more():
    counts = [10, 12, 11, 9, 390, 380, 400, 7]
    batches = [labelled(400, kept) for kept in counts]
    step = trained(nn.Linear(6, 6), lambda *batch: SELECTIONS["rows"](*batch) / 400, batches, settled_after=5)
    assert step.captures == 3


def branching(test):
    def loss(m, x, labels):
        kept = x[labels >= 0]
        return weighted(m(x)) if test(kept) else weighted(m(kept))

    return loss


SPECIAL = {
    "assignment": assigned,
    "none": branching(lambda kept: kept.shape[0] == 0),
    "no elements": branching(lambda kept: not kept.numel()),
    "one": branching(lambda kept: kept.shape[0] == 1),
    "few": branching(lambda kept: kept.shape[0] < 12),
    "len": branching(lambda kept: len(kept) == 0),
    "squeeze": lambda m, x, labels: weighted(m(x[labels >= 0]).squeeze().softmax(0)),
    "broadcast": lambda m, x, labels: (
        weighted(m(x)[labels >= 0] + x[labels >= 0][:1]) + weighted(m(x)[labels >= 0].new_ones(1))
    ),
    "batch norm": lambda m, x, labels: weighted(m(torch.cat([x[labels >= 0]] * 2))) + m.weight.sum(),
    "noise": lambda m, x, labels: weighted((h := m(x[labels >= 0])) + 0 * torch.rand_like(h)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_what_is_special_about_a_count_is_honoured(name):
    model = nn.BatchNorm1d(6) if name == "batch norm" else nn.Linear(6, 6)
    batches = [labelled(24, kept) for kept in (20, 19, 14, 15, 0, 16, 1, 17, 5, 18)]
    trained(model, SPECIAL[name], batches, settled_after=len(batches))


def test_a_result_has_its_own_size():
    model = nn.Linear(6, 6)

    def select(x, labels):
        return model(x)[labels >= 0], model(x).T[:, labels > 1], (labels > 2).nonzero()

    compiled = anfora.torch.compile(select, strict=True)
    with torch.no_grad():
        for kept in (20, 9, 14, 0, 24, 1):
            batch = labelled(24, kept)
            torch.testing.assert_close(compiled(*batch), select(*batch))
    assert compiled.captures <= 2


def test_a_bad_label_among_the_kept_rows_is_named_and_changes_nothing():
    model = nn.Linear(6, 6)
    step = trained(model, SELECTIONS["rows"], [labelled(24, kept) for kept in (20, 9, 14)])
    (x, labels), before = labelled(24, 12), copy.deepcopy(model.state_dict())
    with pytest.raises(anfora.Error, match=r"test_torch_lengths.py:\d+.*label 6 at \[0\] is outside 0 to 5"):
        step(x, torch.where(labels >= 0, 6, -1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Experts(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.router = nn.Linear(6, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6)) for _ in range(count)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, places = torch.where(chosen == number)
            if tokens.numel() > 0:
                y.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, places, None])
        return y


def test_a_loop_over_experts_is_one_program():
    step = trained(Experts(), lambda m, x: weighted(m(x)) / 10, [(torch.randn(40, 6),) for _ in range(6)], 2)
    assert step._skipper.skips == 4


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    def loss(model, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, state = model(packed)
        padded, again = rnn.pad_packed_sequence(outputs, batch_first=True, padding_value=0.5)
        return weighted(padded * again[:, None, None]) + sum(map(weighted, state))

    lengths = [[7, 3, 5, 2], [2, 6, 6, 1], [4, 4, 4, 4], [1, 1, 2, 7], [3, 2, 1, 1]]
    batches = [(torch.randn(4, 7, 3), torch.tensor(each)) for each in lengths]
    trained(kind(3, 4, 2, bidirectional=True), lambda *batch: loss(*batch) / 10, batches)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize(("shape", "dim"), [((0,), None), ((0,), 0), ((0, 3), 0), ((2, 0), 1)])
def test_nothing_is_unique_in_an_empty_tensor(unique, shape, dim):
    def run(x):
        return unique(x, return_inverse=True, return_counts=True, dim=dim)

    x = torch.zeros(shape)
    torch.testing.assert_close(anfora.torch.compile(run, strict=True)(x), run(x))


def conditional(m, x):
    h = m(x)
    # The branch that is not taken would give NaN, and an index that is out of range.
    return weighted(
        torch.cond(
            x.sum() > 0,
            lambda h: m(h) * x.sum().sqrt() + x[(x.sum().view(1) < 0) * 99],
            lambda h: h.tanh() * (-x.sum()).sqrt(),
            (h,),
        )
    )


def repeated(m, x):
    def body(count, h):
        return count + 1, m(h).tanh()

    count, h = while_loop(lambda count, h: count < x.sum().abs() + 1, body, (torch.tensor(0), m(x)))
    return weighted(h) / count


@pytest.mark.parametrize("loss_fn", [conditional, repeated])
def test_a_branch_or_a_loop_is_part_of_the_program(loss_fn):
    batches = [
        (torch.full((4, 6), value) + 0.01 * torch.randn(4, 6),) for value in (0.1, -0.1, 0.2, -0.05, 0.15)
    ]
    step = trained(nn.Linear(6, 6), loss_fn, batches, settled_after=1)
    assert step._skipper.skips == 3, step._skipper.reason


def test_a_branch_sees_the_python_values_of_each_call():
    scale = [1.0]

    def scaled(x):
        return torch.cond(x.sum() > 0, lambda x: x * scale[0], lambda x: x - 1, (x,))

    compiled = anfora.torch.compile(scaled, strict=True)
    for scale[0] in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 3.0):
        torch.testing.assert_close(compiled(torch.ones(3)), torch.full((3,), scale[0]))


@pytest.mark.parametrize("name", ["rows", "both parts", "repeats", "unique", "conditional", "experts"])
def test_such_a_step_exports(name, tmp_path):
    others = {"conditional": lambda m, x, _: conditional(m, x), "experts": lambda m, x, _: weighted(m(x))}
    model, loss_fn = Experts() if name == "experts" else nn.Linear(6, 6), (SELECTIONS | others)[name]
    trained(model, loss_fn, [labelled(24, 12)]).export(tmp_path / "step.anfora")
    trainer, optimizer = (
        anfora.Trainer.load(tmp_path / "step.anfora"),
        torch.optim.SGD(model.parameters(), 0.01),
    )
    for rows, kept in [(24, 24), (31, 0), (40, 11)]:
        x, labels = labelled(rows, kept)
        optimizer.zero_grad()
        (expected := loss_fn(model, x, labels)).backward()
        optimizer.step()
        assert trainer.step(x.numpy(), labels.numpy()) == pytest.approx(expected.item(), rel=1e-4, abs=1e-4)
