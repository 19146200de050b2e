"""A replay follows what it has seen before without PyTorch's dispatcher, and must notice any difference."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch_loops import as_eager, batches, classify, net, sgd

import anfora.torch


def hook(parameter):
    parameter.register_hook(lambda gradient: gradient * 3)


def hook_after(parameter):
    parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", -p.grad))


def hook_on_the_node(parameter):
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    node.register_prehook(lambda gradients: (gradients[0] * 3,))
    return node


# Each begins in the middle of a run.
CHANGES = {
    "a hook": hook,
    "a hook after accumulation": hook_after,
    "a hook on the node": hook_on_the_node,
    "frozen": lambda parameter: parameter.requires_grad_(False),
}
# These act between `backward` and the optimizer's step.
USES = {
    "none": lambda parameter, kept: None,
    "read": lambda parameter, kept: kept.append(parameter.grad),
    "read twice": lambda parameter, kept: kept.append(parameter.grad is parameter.grad),
    "scaled": lambda parameter, kept: parameter.grad.mul_(0.5),
    "viewed": lambda parameter, kept: kept.append(parameter.grad[0]),
    "replaced": lambda parameter, kept: setattr(parameter, "grad", parameter.grad.sign()),
    "dropped": lambda parameter, kept: setattr(parameter, "grad", None),
    "a value first": lambda parameter, kept: kept.append(parameter.tanh().sum().item()),
    "added to": lambda parameter, kept: parameter.square().sum().backward(),
}


def train(lib, before=lambda parameter: None, between=lambda parameter, kept: None):
    model, calls, kept, held = net(), itertools.count(), [], []
    optimizer, parameter = sgd(model), model[0].weight

    @lib.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = classify(model, x, y) * (1 + 0.01 * (call := next(calls)))
        loss.backward()
        if call >= 10:
            between(parameter, kept)
        optimizer.step()
        return loss

    for at, batch in enumerate(batches()):
        held.append(at == 10 and before(parameter))
        kept.append(
            [step(*batch), *(copy.deepcopy(p.grad) for p in model.parameters() if p.grad is not None)]
        )
    return model, optimizer, kept


@pytest.mark.parametrize("change", CHANGES)
@as_eager
def test_a_parameter_changes(lib, change):
    return train(lib, before=CHANGES[change])


@pytest.mark.parametrize("use", USES)
@as_eager
def test_a_new_gradient_is_used(lib, use):
    return train(lib, between=USES[use])


@as_eager
def test_gradients_are_added_to_those_of_earlier_calls(lib):
    model, calls = net(), itertools.count()
    optimizer = sgd(model)
    step = lib.compile(lambda x, y: (classify(model, x, y) * (1.0 + next(calls))).backward())
    for at, batch in enumerate(batches()):
        step(*batch)
        if at < 8 or at % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


FUNCTIONS = {
    "mul": lambda x, a, b: x * a,
    "div": lambda x, a, b: x / a,
    "alpha": lambda x, a, b: torch.add(x, a, alpha=b),
    "clamp": lambda x, a, b: x.clamp(max=a, min=b),
    "pow": lambda x, a, b: torch.pow(x.abs(), a),
    "leaky_relu": lambda x, a, b: F.leaky_relu(x, a),
    "softplus": lambda x, a, b: F.softplus(x, threshold=a),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@as_eager
def test_floats_that_change(lib, name):
    values = [0.5] * 4 + [0.1 * at for at in range(2, 9)] + [1.0, 0.0, -0.0, 2.0, 20.0, -0.5]
    pairs, x = iter([(a, a if at < 6 else -a / 2) for at, a in enumerate(values)]), torch.randn(5)
    step = lib.compile(lambda x: FUNCTIONS[name](x, *next(pairs)))
    return [step(x) for _ in values]


@as_eager
def test_other_tensors_come_to_a_known_function(lib):
    x, y, calls = torch.randn(3), torch.randn(3), itertools.count()
    pairs = [(x, y)] * 5 + [(x, x), (y, x), (x, y[:1]), (x.double(), y), (x, y.to_sparse()), (x, y)]
    step = lib.compile(lambda: torch.sub(*pairs[next(calls)]))
    return [step() for _ in pairs]


class SineAsCosine(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})


@as_eager
def test_a_function_mode_around_a_call_sees_known_functions(lib):
    x, calls = torch.randn(3), itertools.count()
    step = lib.compile(lambda x: torch.sin(x + 1) * next(calls))
    results = [step(x) for _ in range(20)]
    with SineAsCosine():
        results += [step(x) for _ in range(20)]
    return results + [step(x) for _ in range(20)]


def test_a_profiler_sees_the_optimizers_range():
    with torch.profiler.profile() as profile:
        train(anfora.torch)
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profile.events()) == 20
    assert torch.autograd.profiler.record_function is torch.profiler.record_function
