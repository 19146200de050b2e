"""What Python code does to tensors is honoured. What runs in PyTorch is named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch_support import Twins, holding, sgd, weighted

import anfora
from anfora.torch import PerformanceWarning, eval_step, train_step


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -ctx.factor * dy, None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return x.exp(), x * y, x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0], inputs[1])

    @staticmethod
    def backward(ctx, first, second, _):
        power, y = ctx.saved_tensors
        return 3 * first * power + second * y, second if ctx.needs_input_grad[1] else None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return 5 * dy


reverse = Reverse.apply


def writes_through_views(m, x):
    y = m.w * x
    row, column = y[1], y.T[2]
    y[:, ::2] += m.w[:, 1:3]
    row.mul_(3)
    y.diagonal().fill_(0.5)
    y.view(-1)[5:7] = m.w[0, :2]
    y[x > 0.5] = 0
    return weighted(y) + weighted(column) + row.sum()


def reshape_that_copies(m, x):
    y = m.w * x
    y.T.reshape(-1).zero_()
    y.reshape(-1)[:3].zero_()
    y.contiguous().add_(1)
    return weighted(y.square())


def untracked_writes(m, x):
    y = m.w * x
    y.detach()[0].mul_(2)
    with torch.no_grad():
        y[1] = 7
    y.data.round_()
    return weighted(y.square())


def tracked_write_to_a_detached_alias(m, x):
    y = m.w * x
    alias = y.detach()
    alias += m.w.sin()
    return weighted(y.square()) + alias.square().sum()


def clamped_parameter(m, x):
    m.w.data.clamp_(-0.5, 0.5)
    return weighted((m.w * x).sin())


def replaced_data(m, x):
    original = m.w.data
    m.w.data = original.sign()
    y = m.w * x
    m.w.data = original
    return weighted(y.sin())


def assigned_buffer(m, x):
    before = m.average
    m.average = 0.9 * m.average + (m.w * x).detach()
    return weighted(m.w * (m.average + before))


def views_changed_in_place(m, x):
    y = (m.w * x).t_().unsqueeze_(0)
    target = torch.empty(3, 4)
    torch.add(x, 1, out=target)
    return weighted(y) + weighted(y.clone().detach_() * m.w.T) + weighted(m.w * target)


def strided_view(m, x):
    return weighted((m.w * x)[1:].as_strided((2, 3), (2, 1)).sin())


def resized(m, x):
    y = x.clone()
    early = y[0]
    y.resize_(2, 3).mul_(2)
    shrunk = weighted((y + m.w[:2, :3]).sin()) + weighted((early + m.w[0]).sin())
    y.resize_(16)[12:] = m.w[0]
    blank = x.new_empty(0).resize_as_(x).fill_(2)
    return shrunk + weighted(y.sin()) + weighted(x.clone()[1].resize_(2, 4) * blank[1:] * m.w[1:])


def branches_on_autograd_state(m, x):
    y = m.w * x
    flags = [y.requires_grad, x.requires_grad, y.detach().requires_grad, y.grad_fn is None, y.is_leaf]
    return weighted(y) * sum(2**at * flag for at, flag in enumerate(flags)) / 10


def custom_functions(m, x):
    power, product, positive = Pair.apply(m.w, x)
    return weighted(reverse(m.w, 0.5) * x + Pair.apply(x, m.w)[1] + power * positive + product)


def custom_function_in_place(m, x):
    y = m.w * x
    DoubleInPlace.apply(y)
    return weighted(y.sin())


def checkpoints(m, x):
    y = checkpoint(lambda y: (y * m.w).sin(), m.w * x, use_reentrant=True)
    return weighted(checkpoint(torch.tanh, y, use_reentrant=False))


def gradient_penalty(m, x):
    hidden = (m.w * x).tanh()
    of_hidden, of_w = torch.autograd.grad(hidden.pow(3).sum(), [hidden, m.w], create_graph=True)
    (plain,) = torch.autograd.grad(hidden.sum(), m.w, retain_graph=True)
    return weighted(of_hidden + of_w.square() + plain * m.w)


def gradient_by_a_late_leaf(m, x):
    x = x.clone()
    early = x * 2
    x.requires_grad = True
    unused = torch.ones(1, requires_grad=True)
    slope, none = torch.autograd.grad(
        (early * x * m.w).sin().sum(), [x, unused], create_graph=True, allow_unused=True
    )
    assert none is None
    return weighted(slope)


def distributions(m, x):
    normal, beta = torch.distributions.Normal(m.w, 1 + x.abs()), torch.distributions.Beta(m.w.exp(), 2.0)
    return -(normal.log_prob(x) + beta.log_prob(x.sigmoid())).mean()


def more_distributions(m, x):
    factor = (m.w[:, :3] / 9).tril(-1) + torch.diag(m.w[:, 3].sigmoid() + 1)
    normal = torch.distributions.MultivariateNormal(m.w[:, 0], scale_tril=factor, validate_args=False)
    return F.gaussian_nll_loss(m.w, x, m.w.exp() + 1) - normal.log_prob(x.T).mean()


def narrow_integers(m, x):
    pixels = (x.abs() * 60).to(torch.uint8)
    return weighted(m.w * (pixels * 7 + 200) / 255)


HONOURED = [
    writes_through_views, reshape_that_copies, untracked_writes, tracked_write_to_a_detached_alias,
    clamped_parameter, replaced_data, assigned_buffer, views_changed_in_place, strided_view,
    branches_on_autograd_state, custom_functions, custom_function_in_place, checkpoints, gradient_penalty,
    gradient_by_a_late_leaf, distributions, narrow_integers, more_distributions,
]  # fmt: skip


@pytest.mark.parametrize("loss", HONOURED)
def test_honoured(loss):
    twins = Twins(holding({"average": torch.zeros(3, 4)}, w=randn(3, 4)), loss, strict=True)
    for _ in range(4):
        twins.train(randn(3, 4))
    assert twins.step.captures == 1


def test_writes_reach_the_callers_tensors():
    outside, x = torch.zeros(2), torch.tensor([[1.0, 9.0], [-2.0, 9.0]])
    step = eval_step(nn.Identity(), lambda _, x: outside.add_(x.relu_()) * 1)
    step(x[:, 0])
    assert step(x[:, 0]).tolist() == outside.tolist() == [2.0, 0.0]
    assert x.tolist() == [[1.0, 9.0], [0.0, 9.0]]


def test_a_teacher_outside_the_module_is_read_live():
    teacher = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False), nn.Dropout(1.0))
    twins = Twins(nn.Linear(3, 3), lambda m, x: F.mse_loss(m(x), teacher(x).detach())).train(randn(4, 3))
    teacher.eval()
    twins.train(randn(4, 3))
    teacher[1].bias.data.add_(1)
    twins.train(randn(4, 3))


class Stateful(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.cell, self.state, self.table = nn.GRUCell(3, 3), state, None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        self.last = self.cell(x, self.state)
        self.state = self.last.detach()
        return weighted(self.last * self.table)


@pytest.mark.parametrize("start", [torch.zeros(2, 3), None])
def test_state_in_an_attribute_is_carried(start):
    twins = Twins(Stateful(start), lambda m, x: m(x))
    first = twins.compiled.state
    twins.train(randn(2, 3), steps=4)
    torch.testing.assert_close(twins.compiled.last, twins.eager.last)
    assert first is None or not first.any()


def test_a_hook_that_the_model_adds_once_is_added_once():
    """transformers collects `hidden_states` so."""

    def loss(model, x):
        if not hasattr(model, "is_hooked"):
            model.register_forward_hook(lambda module, x, y: y * 2)
            model.is_hooked = True
        return weighted(model(x))

    twins = Twins(nn.Linear(3, 2), loss).train(randn(2, 3)).train(randn(4, 3))
    torch.testing.assert_close(*(loss(model, torch.ones(3)) for model in twins.models))


def refusal(loss, model=None, *args, **options):
    model = model or holding(w=randn(3))
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(anfora.Error) as caught:
        train_step(model, sgd(model.parameters()), loss, **options)(*args)
    assert all(map(torch.equal, model.parameters(), before))
    return str(caught.value)


def swallows_the_refusal(m, x):
    try:
        return torch.linalg.det(m.w[:, :3])
    except Exception:
        return m.w.sum()


def view_of_memory_that_grew(m, x):
    y = torch.ones(3)
    view = y[1:]
    y.resize_(9).zero_()
    return m.w.sum() * (view.sum() + 1)


def write_through_an_expanded_view(m, x):
    y = x[0] * m.w[0]
    y.expand(2, 4)[1].mul_(2)
    return weighted(y)


HELPED = {
    "resize_": resized,
    "resize_.default": view_of_memory_that_grew,
    "resizes": lambda m, x: weighted(m.w * torch.add(x, 1, out=torch.empty(0))),
    "det": swallows_the_refusal,
    "torch.func": lambda m, x: torch.func.jacrev(lambda w: w.sin().sum())(m.w).sum(),
    "on complex numbers": lambda m, x: torch.fft.fft(m.w).log().abs().sum(),
    "as_strided": lambda m, x: weighted((m.w * x)[1].as_strided((2, 2), (1, 1), 1)),
    "`expand`": write_through_an_expanded_view,
}


@pytest.mark.parametrize("name", HELPED)
def test_what_runs_in_pytorch_is_right_and_is_named(name):
    twins = Twins(holding(w=randn(3, 4)), HELPED[name])
    with pytest.warns(PerformanceWarning, match=rf"test_torch_capture.py:\d+.*{name}") as warned:
        twins.train(randn(3, 4), steps=4)
    assert sum(warning.category is PerformanceWarning for warning in warned) == 1
    assert name in refusal(HELPED[name], holding(w=randn(3, 4)), randn(3, 4), strict=True)


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (lambda m: m.w * 2, "single float"),
        (lambda m: m.w.detach().sum(), "depends on no parameter"),
        (lambda m: torch.linalg.cholesky(-torch.diag(m.w.exp())).sum(), "not positive-definite"),
        (lambda m: torch.linalg.inv(m.w.expand(3, 3)).sum(), "singular"),
    ],
)
def test_refused(loss, name):
    assert name in refusal(loss)


def test_explain_lists_all_that_runs_in_pytorch_with_its_place():
    class Odd(nn.Module):
        def forward(self, x):
            self.calls += 1
            return torch.linalg.matrix_exp(x).sum() + torch.special.bessel_j0(x.detach()).sum()

    line, model = Odd.forward.__code__.co_firstlineno + 2, holding(w=randn(2, 2), odd=Odd())
    model.odd.calls, before = 0, model.w.detach().clone()
    lines = train_step(model, sgd(model.parameters()), lambda m: m.odd(m.w)).explain().splitlines()[:2]
    assert [f"test_torch_capture.py:{line}, in odd (Odd)" in text for text in lines] == [True, True]
    assert "linalg_matrix_exp" in lines[0] and "bessel_j0" in lines[1]
    assert model.odd.calls == 0 and model.w.grad is None and torch.equal(model.w, before)


@pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning")
def test_tensors_that_share_memory_which_the_step_writes():
    twins = Twins(holding(a=randn(3), b=randn(3)), lambda m, x: (m.a * m.b * x).sum()).train(
        randn(3), steps=3
    )
    for model in twins.models:
        model.b.data = model.a.data
    twins.train(randn(3), steps=3)
    assert "shares memory" in refusal(twins.loss, twins.compiled, randn(3), strict=True)


def test_invalid_arguments_of_a_distribution_fail_the_step():
    message = refusal(
        lambda m: torch.distributions.Normal(0.0, -m.w.abs(), validate_args=True).entropy().sum()
    )
    assert "the arguments are valid" in message
