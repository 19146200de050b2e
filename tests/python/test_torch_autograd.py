"""Backward passes, hooks, custom functions, optimizers and draws in a compiled call, against eager."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch_loops import Eager, as_eager, batches, classify, is_skipped, net, sgd

import anfora.torch

# The last two make a sparse gradient and call a closure, and have tests of their own.
OPTIMIZERS = sorted(
    name
    for name, kind in vars(optim).items()
    if inspect.isclass(kind)
    and issubclass(kind, optim.Optimizer)
    and name not in ("Optimizer", "SparseAdam", "LBFGS")
)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
@as_eager
def test_every_optimizer_compiles(lib, name, foreach):
    kind, model = (
        getattr(optim, name),
        nn.Sequential(nn.Linear(6, 16, False), nn.Tanh(), nn.Linear(16, 3, False)),
    )
    settings = {"foreach": foreach} if "foreach" in inspect.signature(kind).parameters else {}
    optimizer = kind(model.parameters(), lr=1e-4 if name == "Muon" else 0.01, **settings)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step, losses = lib.train_step(model, optimizer, classify, strict=True), []
    for batch in batches(count=10):
        losses.append(step(*batch))
        schedule.step()
    assert getattr(step, "captures", 0) <= 4
    return losses, model, optimizer


@as_eager
def test_lbfgs(lib):
    model = net()
    optimizer = optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    @lib.compile
    def step(x, y):
        def closure():
            optimizer.zero_grad()
            (loss := classify(model, x, y)).backward()
            return loss

        return optimizer.step(closure)

    return [step(*batch) for batch in batches(count=1) * 2], model


class Lookahead:
    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad(set_to_none=False)

    def step(self):
        self.inner.step()
        self.count += 1
        for slow, fast in (
            zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 3 == 0 else ()
        ):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


class Centred(optim.Adam):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.sub_(p.grad.mean())
        super().step()
        self.param_groups[0]["lr"] /= 1 + 1 / self.state[p]["step"].item()


def hooked(parameters):
    optimizer = optim.Adam(parameters, 0.01)
    optimizer.register_step_pre_hook(
        lambda own, *_: own.param_groups[0]["params"][0].grad.mul_(-1).sum() and None
    )
    optimizer.register_step_post_hook(
        lambda own, *_: own.param_groups[0].update(lr=own.param_groups[0]["lr"] * 0.9)
    )
    return optimizer


@pytest.mark.parametrize(
    "make", [lambda p: Lookahead(optim.Adam(p, 0.01)), partial(Centred, lr=0.01), hooked]
)
@as_eager
def test_wrappers_subclasses_and_hooks(lib, make):
    model = net()
    step = lib.train_step(model, make(model.parameters()), classify, strict=True)
    return [step(*batch) for batch in batches(count=10)], model


@as_eager
def test_a_part_filled_sum_is_dropped_or_applied(lib):
    model = net()
    optimizer = sgd(model)
    step, seen = lib.train_step(model, optimizer, classify, accumulate=3, max_grad_norm=0.1), []
    for at, batch in enumerate(batches(count=30)):
        seen.append((step(*batch), step.grad_norm, copy.deepcopy(model[0].bias.grad)))
        if at in (4, 22):
            optimizer.step()
        if at in (4, 15, 22):
            optimizer.zero_grad()
    assert is_skipped(step)
    return seen, model


@as_eager
def test_two_passes_around_a_perturbation(lib):
    model = net()
    optimizer = sgd(model)

    @partial(lib.compile, strict=True)
    def step(x, y):
        classify(model, x, y).backward()
        with torch.no_grad():
            shifts = [0.05 * p.grad / p.grad.norm() for p in model.parameters()]
            torch._foreach_add_(list(model.parameters()), shifts)
        model.zero_grad()
        classify(model, x, y).backward()
        for p, shift in zip(model.parameters(), shifts, strict=True):
            p.data -= shift
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches(count=5):
        step(*batch)
    return model


@as_eager
def test_an_adversarial_input_and_a_retained_graph(lib):
    model = net()
    optimizer = sgd(model)

    @partial(lib.compile, strict=True)
    def step(x, y):
        optimizer.zero_grad()
        x.requires_grad = True
        loss = classify(model, x, y)
        loss.backward(retain_graph=True)
        (loss * loss).backward(inputs=[model[0].weight])
        classify(model, x.detach() + 0.1 * x.grad.tanh(), y).backward()
        optimizer.step()

    data = batches(count=8)
    for batch in data:
        step(*batch)
    assert is_skipped(step)
    return model, [x.grad for x, _ in data]


@as_eager
def test_a_gradient_through_an_inner_update(lib):
    def loss(m, x, y):
        weights = dict(m.named_parameters())
        gradients = torch.autograd.grad(classify(m, x[:4], y[:4]), list(weights.values()), create_graph=True)
        adapted = {name: w - 0.5 * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return F.cross_entropy(torch.func.functional_call(m, adapted, x[4:]), y[4:])

    model = net()
    step = lib.train_step(model, sgd(model), loss, strict=True)
    return [step(*batch) for batch in batches(count=5)], model


@as_eager
def test_an_optimizer_inside_the_backward_pass(lib):
    model = net()
    optimizers = {p: optim.Adam([p], 0.01) for p in model.parameters()}
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(
            lambda p: [optimizers[p].step(), optimizers[p].zero_grad(), None][2]
        )
    step = lib.compile(lambda x, y: classify(model, x, y).backward(), strict=True)
    for batch in batches(count=6):
        step(*batch)
    return model


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda m, seen: m[2].register_full_backward_hook(
            lambda _, dx, dy: (seen.append(dy[0].sum()), (dx[0] * 2,))[1]
        ),
        lambda m, seen: m[2].register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
        lambda m, seen: m[0].weight.register_hook(lambda g: seen.append(g.norm().item())),
        lambda m, seen: m[0].weight.register_hook(torch.neg),
        lambda m, seen: m[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone())),
        lambda m, seen: m[1].register_forward_hook(lambda _, x, y: [y.register_hook(torch.neg), y][1]),
        lambda m, seen: (
            node := torch.autograd.graph.get_gradient_edge(m[0].bias).node,
            node.register_hook(lambda *_: seen.append(1)),
        ),
    ],
)
@pytest.mark.parametrize("whole", [True, False])
@as_eager
def test_hooks_that_are_added_later(lib, add_hook, whole):
    model, seen, held = net(), [], []
    optimizer = sgd(model)

    def step(x, y):
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.step()

    step = lib.compile(step) if whole else [lib.compile(model), step][1]
    for at, batch in enumerate(batches(count=8)):
        held += [add_hook(model, seen)] if at == 4 else []
        step(*batch)
    return seen, model


@as_eager
def test_a_compiled_module_stays_the_same_object(lib):
    model = net()
    assert lib.compile(model) is model and type(model) is nn.Sequential
    x = torch.randn(4, 6, requires_grad=True)
    for _ in range(4):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    twin[0].weight.data.zero_()
    with torch.inference_mode():
        outputs = model(x), twin(x), loaded(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    return outputs, x.grad, [p.grad for p in model.parameters()]


@as_eager
def test_a_graph_that_goes_on_across_calls(lib):
    cell = nn.GRUCell(6, 4)
    optimizer, forward = sgd(cell), lib.compile(cell.forward, strict=True)
    finish = lib.compile(
        lambda state: [state.square().sum().backward(), optimizer.step(), optimizer.zero_grad()]
    )
    for _ in range(3):
        state = torch.zeros(8, 4)
        for x, _ in batches(count=3):
            state = forward(x, state)
        finish(state)
    return cell


@as_eager
def test_a_result_that_another_comes_from_keeps_its_place_in_the_graph(lib):
    model = net()
    function = lib.compile(lambda x: (hidden := model[:2](x), model[2](hidden)), strict=True)
    seen = []
    for x, _ in batches(count=4):
        hidden, y = function(x)
        seen += torch.autograd.grad(y.sin().sum(), [hidden, model[0].bias])
    return seen


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w: [(y := w.sin().sum()).backward(), y.backward()], "a second time"),
        (lambda w: w.detach().sum().backward(), "does not require grad"),
        (lambda w: (w * 2).backward(), "only for scalar outputs"),
        (lambda w: torch.autograd.grad(w.sum(), torch.ones(1, requires_grad=True)), "not have been used"),
        (lambda w: w.mul_(2), "in-place operation"),
        (lambda w: (w * 2).requires_grad_(False), "leaf variables"),
        (lambda w: w.item(), "3 elements"),
        (lambda w: w[5], "out of bounds"),
    ],
)
def test_mistakes_raise_pytorchs_errors(function, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        anfora.torch.compile(function)(torch.ones(3, requires_grad=True))


class Tracked(torch.autograd.Function):
    """Its backward pass writes a buffer, and may look at a value."""

    @staticmethod
    def forward(ctx, x, norm, looks):
        ctx.norm, ctx.looks = norm, looks
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        ctx.norm.lerp_(dy.norm(), 0.5)
        return dy / (float(ctx.norm.numpy()) if ctx.looks else ctx.norm) / 9, None, None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x.detach().numpy()
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, dy):
        return torch.from_numpy(ctx.slope * dy.numpy())


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.layer(x).backward(dy)
        return x.grad, None


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        ctx.log.append(dy.sin().cos() * 2)
        return ctx.log[-1], None


@as_eager
def test_a_gradient_that_a_custom_function_keeps_is_not_the_parameters_own(lib):
    weights, log = [nn.Parameter(torch.randn(3)) for _ in range(12)], []

    @lib.compile
    def step(x):
        sum((Logged.apply(w, log) * x).sum() for w in weights).backward()
        for w in weights:
            w.grad.zero_()
            w.grad = None

    for x in torch.randn(6, 3):
        step(x)
    assert getattr(step, "captures", 1) == 1
    return log


def second_derivative(m, h):
    (slope,) = torch.autograd.grad(Exp.apply(h).sin().sum(), h, create_graph=True)
    return slope + h


MIDDLES = {
    "buffer": lambda m, h: Tracked.apply(h + Tracked.apply(h, m.norm, False).sin(), m.norm, False),
    "value": lambda m, h: h + Tracked.apply(Exp.apply(h), m.norm, True),
    "numpy": lambda m, h: InNumPy.apply(h),
    "nested": lambda m, h: Recomputed.apply(h, m.middle),
    "second derivative": second_derivative,
    "variable": lambda m, h: (
        h + torch.autograd.grad((v := torch.autograd.Variable(h.data, requires_grad=True)).sin().sum(), v)[0]
    ),
    "retained": lambda m, h: [h.retain_grad(), h][1],
    "write that the gradient sees": lambda m, h: [y := h.sin(), h.data.mul_(2), y][2],
    "func": lambda m, h: torch.vmap(torch.func.grad(lambda row: m.middle(row).sin().sum()))(h),
    "jacobian": lambda m, h: h * torch.func.jacfwd(torch.sin)(h[0]).sum(0),
    "cond": lambda m, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
    "checkpoint around help": lambda m, h: checkpoint(
        lambda h: h * torch.linalg.svdvals(h)[0], h, use_reentrant=False
    ),
    "unique": lambda m, h: h * len(h.detach().round().unique()),
    "sparse": lambda m, h: torch.sparse.mm(torch.eye(8).to_sparse(), h),
    "subclass": lambda m, h: h.as_subclass(Marked).sin().as_subclass(torch.Tensor),
    "packed": lambda m, h: nn.utils.rnn.pad_packed_sequence(
        nn.utils.rnn.pack_padded_sequence(h[:, None].expand(8, 2, 16), torch.tensor([8, 3]))
    )[0].sum(1),
    "list of tensors": lambda m, h: h * torch.tensor([h[0, 0].detach(), m.norm.add_(1)]).sum(),
    "parameter": lambda m, h: h * nn.Parameter(h.detach() * 2),
}


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("name", MIDDLES)
@as_eager
def test_what_a_forward_pass_may_hold(lib, name, whole):
    model = net()
    model.middle = nn.Linear(16, 16)
    model.register_buffer("norm", torch.ones(()))

    def loss(m, x, y):
        return F.cross_entropy(m[2](MIDDLES[name](m, m[0](x) / 2).tanh()), y)

    optimizer = sgd(model)
    step = (
        lib.train_step(model, optimizer, loss)
        if whole
        else Eager.train_step(model, optimizer, lib.compile(loss))
    )
    return [step(*batch) for batch in batches(count=4)], model


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"max_norm": 0.5}, optim.SGD),
        ({"scale_grad_by_freq": True}, optim.SGD),
        ({"sparse": True}, optim.SGD),
        ({"sparse": True}, optim.SparseAdam),
        ({"sparse": True}, optim.Adagrad),
    ],
)
@as_eager
def test_embeddings(lib, settings, make):
    model = nn.Embedding(5, 3, padding_idx=0, **settings)
    step = lib.train_step(model, make(model.parameters(), 0.1), lambda m, ids: m(ids).sin().sum())
    return [step(torch.randint(5, (2, 4))) for _ in range(4)], model


@as_eager
def test_a_parameter_that_is_sliced_away_decays(lib):
    model = nn.ParameterList([torch.ones(2), torch.ones(3), torch.ones(1)])
    step = lib.train_step(
        model, optim.AdamW(model.parameters(), 0.1), lambda m: torch.cat([m[0], m[1]])[:2].sum()
    )
    return [step() for _ in range(3)], model


DRAWS = {
    "factories": lambda x: torch.rand(3) + torch.randn(3) + torch.randint(9, (3,)) + torch.randperm(3),
    "like": lambda x: torch.rand_like(x) + torch.randn_like(x.T).T + torch.randint_like(x, 5),
    "in place": lambda x: x.clone().normal_(1, 2) + x.new_empty(3).uniform_() + torch.empty(3).exponential_(),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()) + x.new_empty(4, 1).bernoulli_(0.5),
    "normal": lambda x: torch.normal(x, x.abs()) + torch.normal(x, 2.0) + torch.normal(1.0, 2.0, (3,)),
    "categorical": lambda x: (
        torch.distributions.Categorical(logits=x).sample() + torch.multinomial(x.exp(), 2).sum(1)
    ),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "beta": lambda x: torch.distributions.Beta(x.exp(), 1.0).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
@as_eager
def test_draws_are_pytorchs_own(lib, name):
    function = lib.compile(DRAWS[name], strict=name != "beta")
    return [
        function(torch.randn(rows, 3).T.T if name != "bernoulli" else torch.randn(4, 3))
        for rows in (4, 4, 4, 5, 6, 7)
    ], torch.rand(1)


def test_the_generators_state_repeats_masks():
    @anfora.torch.compile(strict=True)
    def masks(x):
        state = torch.get_rng_state().clone()
        first, second = F.dropout(x), F.dropout(x)
        with torch.random.fork_rng(devices=[]):
            forked = F.dropout(x)
        third = F.dropout(x)
        torch.set_rng_state(state)
        return first, second, forked, third, F.dropout(x)

    for _ in range(4):
        first, second, forked, third, again = masks(torch.ones(99))
        assert torch.equal(first, again) and torch.equal(forked, third) and not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_a_compiled_module_has_the_same_masks(reentrant):
    layer, x = (
        anfora.torch.compile(nn.Sequential(nn.Dropout(), nn.Identity())),
        torch.ones(99, requires_grad=True),
    )
    for _ in range(5):
        x.grad, y = None, checkpoint(lambda x: layer(x).square(), x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, 2 * y)


@as_eager
def test_a_gradient_scaler(lib):
    model, scaler = net(), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = optim.AdamW(model.parameters(), 0.01)

    @lib.compile
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(classify(model, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()

    for at, (x, y) in enumerate(batches(count=6)):
        step(x * (torch.nan if at == 3 else 1), y)
    return model, scaler.get_scale()


@as_eager
def test_lazy_and_reparametrised_layers(lib):
    norms = nn.utils.parametrizations
    model = nn.Sequential(
        nn.LazyLinear(5), norms.spectral_norm(nn.Linear(5, 5)), norms.weight_norm(nn.Linear(5, 3))
    )
    step = lib.train_step(model, sgd(model), classify)
    return [step(*batch) for batch in batches(count=5)], model


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, when_done):
        ctx.save_for_backward(x)
        ctx.when_done = when_done
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0], None


class SquareWithCallback(Square):
    @staticmethod
    def backward(ctx, dy):
        torch.autograd.Variable._execution_engine.queue_callback(ctx.when_done)
        return Square.backward(ctx, dy)


def with_rounded_activations(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (4 * x.detach()).round(), lambda x: x / 4):
        return Square.apply(model(x), None)


def with_a_mutation_allowed(model, x):
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = (z := model(x) + 1).sin()
        (y + z.mul_(2)).mean().backward()
    return model(x)


def with_binary_weights(model, x):
    """PyTorch saves a view of a linear layer's weight, and the other factor of a product itself."""
    weights = model[2].weight, model[2].bias
    originals = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data.sign()
    y = model(x) * model[2].bias
    for weight, original in zip(weights, originals, strict=True):
        weight.data = original
    return y


def with_a_callback(model, x):
    return SquareWithCallback.apply(model(x), lambda: model[0].bias.grad.neg_())


def with_a_loss_that_leaves_a_checkpoint(model, x):
    def block(x):
        model.penalty = x.square()
        return x.sin()

    return checkpoint(block, model(x), use_reentrant=True) + model.penalty


def with_a_checkpoint_that_asks_for_the_mode(model, x):
    return checkpoint(lambda x: x * (1 + torch.is_grad_enabled()), model(x), use_reentrant=True)


@pytest.mark.parametrize(
    "forward",
    [
        with_rounded_activations,
        with_a_mutation_allowed,
        with_binary_weights,
        with_a_callback,
        with_a_loss_that_leaves_a_checkpoint,
        with_a_checkpoint_that_asks_for_the_mode,
    ],
)
@as_eager
def test_a_backward_pass_that_is_not_the_plain_gradient(lib, forward):
    model = net()
    step = lib.train_step(model, sgd(model), lambda m, x, y: F.cross_entropy(forward(m, x), y))
    return [step(*batch) for batch in batches(count=6)], model
