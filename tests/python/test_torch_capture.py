"""What Python code does to tensors is honoured, or refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch_support import Twins, holding, sgd, weighted

import anfora
from anfora.torch import eval_step, train_step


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
    target = torch.empty(0)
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
    gradient_by_a_late_leaf, distributions, narrow_integers, resized, more_distributions,
]  # fmt: skip


@pytest.mark.parametrize("loss", HONOURED)
def test_honoured(loss):
    twins = Twins(holding({"average": torch.zeros(3, 4)}, w=randn(3, 4)), loss)
    for _ in range(3):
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


def test_state_in_an_attribute_is_carried():
    start = torch.zeros(2, 3)
    model = Stateful(start)
    Twins(Stateful(torch.zeros(2, 3)), lambda m, x: m(x)).train(randn(2, 3), steps=3)
    train_step(model, sgd(model.parameters()))(randn(2, 3))
    assert model.state.any() and not start.any() and model.table is None


def test_a_hook_that_the_model_adds_once_is_added_once():
    """transformers collects `hidden_states` so."""

    def loss(model, x):
        if not hasattr(model, "is_hooked"):
            model.register_forward_hook(lambda module, x, y: y * 2)
            model.is_hooked = True
        return weighted(model(x))

    twins = Twins(nn.Linear(3, 2), loss).train(randn(2, 3)).train(randn(4, 3))
    torch.testing.assert_close(*(loss(model, torch.ones(3)) for model in twins.models))


def refusal(loss, model=None, *args, optimizer=sgd):
    model = model or holding(w=randn(3))
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(anfora.Error) as caught:
        train_step(model, optimizer(model.parameters()), loss)(*args)
    assert all(map(torch.equal, model.parameters(), before))
    return str(caught.value)


def swallows_the_refusal(m):
    try:
        return m.w.sum() * m.w[0].item()
    except Exception:
        return m.w.sum()


def view_of_memory_that_grew(m):
    y = torch.ones(3)
    view = y[1:]
    y.resize_(9).zero_()
    return m.w.sum() * view.sum()


def second_derivative_of_a_saved_result(m):
    return torch.autograd.grad(Pair.apply(m.w, m.w)[0].sum(), m.w, create_graph=True)[0].sum()


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (lambda m: m.w.sum() if m.w.sum() > 0 else m.w.mean(), "control flow"),
        (lambda m: m.w.sum() * m.w.tolist()[0], "control flow"),
        (lambda m: m.w.sum() * float(m.w.detach().numpy()[0]), "Tensor.numpy"),
        (lambda m: m.w[m.w > 0].sum(), "aten.nonzero"),
        (lambda m: ((y := m.w * 2).register_hook(torch.neg), y.sum())[1], "register_hook"),
        (lambda m: m.w.sum().backward(), "backward pass itself"),
        (lambda m: torch.func.grad(lambda w: w.sin().sum())(m.w).sum(), "torch.func"),
        (lambda m: m.w.requires_grad_(False).sum(), "requires_grad"),
        (lambda m: m.w.add_(1).sum(), "changed in place"),
        (lambda m: torch.fft.fft(m.w).log().abs().sum(), "on complex numbers"),
        (lambda m: m.w * 2, "single float"),
        (lambda m: m.w.detach().sum(), "depends on no parameter"),
        (lambda m: (m.w * 2).resize_(2).sum(), "requires a gradient"),
        (lambda m: m.w.detach().resize_(9).sum() + m.w.sum(), "input, parameter or buffer"),
        (view_of_memory_that_grew, "before `resize_`"),
        (lambda m: F.gaussian_nll_loss(m.w, m.w * 2, -m.w.exp()), "no variance is negative"),
        (lambda m: torch.linalg.cholesky(-torch.diag(m.w.exp())).sum(), "not positive-definite"),
        (lambda m: torch.linalg.inv(m.w.expand(3, 3)).sum(), "singular"),
        pytest.param(
            lambda m: torch.grid_sampler_3d(*[m.w.expand(1, 1, 1, 1, 3)] * 2, 2, 0, True).sum(),
            "sampler_3d",
            marks=pytest.mark.skipif(
                torch.__version__ < "2.16", reason="PyTorch refuses bicubic volumes too"
            ),
        ),
        (swallows_the_refusal, "control flow"),
        (second_derivative_of_a_saved_result, "second derivative of Pair"),
    ],
)
def test_refused(loss, name):
    assert name in refusal(loss)


def test_one_error_lists_every_unsupported_operator_with_its_place():
    class Odd(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x).sum() + torch.special.bessel_j0(x).sum()

    line = Odd.forward.__code__.co_firstlineno + 1
    lines = refusal(lambda m: m.odd(m.w), holding(w=randn(2, 2), odd=Odd())).splitlines()
    assert [f"test_torch_capture.py:{line}, in odd (Odd)" in text for text in lines] == [True, True]
    assert "linalg_matrix_exp" in lines[0] and "bessel_j0" in lines[1]


def test_state_that_starts_as_none_is_refused():
    assert "kept from an earlier call" in refusal(None, Stateful(None), randn(2, 3))


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model, _: model.register_full_backward_hook(lambda *_: None),
        lambda model, _: model.weight.register_hook(torch.neg),
        lambda model, _: model.weight.register_post_accumulate_grad_hook(print),
        lambda _, optimizer: optimizer.register_step_post_hook(print),
    ],
)
def test_hooks_added_later_are_refused(add_hook):
    model = nn.Linear(2, 1)
    optimizer = sgd(model.parameters())
    step = train_step(model, optimizer)
    step(randn(2))
    add_hook(model, optimizer)
    with pytest.raises(anfora.Error, match="hooks"):
        step(randn(2))


def test_unknown_optimizers_are_refused():
    class Signed(torch.optim.SGD):
        def step(self):
            pass

    assert "Adamax" in refusal(None, optimizer=torch.optim.Adamax)
    assert "Signed" in refusal(None, optimizer=Signed)


def test_shared_memory_that_the_step_writes_is_refused():
    model = holding(a=randn(3), b=randn(3))
    assert "shares memory" in refusal(lambda m, x: (m.a * x).sum(), model, model.a.detach())
    assert "detach it" in refusal(lambda m, x: (m.a * x).sum(), model, model.b * 2)
    model.b.data = model.a.data
    assert "`a` and `b` share memory" in refusal(lambda m: (m.a * m.b).sum(), model)


def test_invalid_arguments_of_a_distribution_fail_the_step():
    message = refusal(
        lambda m: torch.distributions.Normal(0.0, -m.w.abs(), validate_args=True).entropy().sum()
    )
    assert "the arguments are valid" in message
