"""Things that people write inside a training step. `kept` is whatever lasts from call to call."""

import copy
import io
import math
import pickle
import queue
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn, optim
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.optim import swa_utils
from torch.utils.flop_counter import FlopCounterMode
from torch_loops import as_eager, batches, classify, net, sgd

IDIOMS = {}


def idiom(body):
    IDIOMS[body.__name__] = body
    return body


def train(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@idiom
def best_copy(model, optimizer, kept, x, y):
    loss = train(optimizer, classify(model, x, y))
    if loss < kept.get("best", 9):
        kept["best"] = loss.item()
        kept["m"] = copy.deepcopy(model)
        kept["sd"] = {k: v.clone() for k, v in model.state_dict().items()}


@idiom
def saving(model, optimizer, kept, x, y):
    train(optimizer, classify(model, x, y))
    f = io.BytesIO()
    torch.save({"m": model.state_dict(), "o": optimizer.state_dict()}, f)
    f.seek(0)
    kept["l"] = torch.load(f)["m"]


@idiom
def rolling_back(model, optimizer, kept, x, y):
    kept.setdefault("sd", copy.deepcopy(model.state_dict()))
    loss = train(optimizer, classify(model, x, y))
    if loss > 1.1:
        model.load_state_dict(kept["sd"])


@idiom
def frozen_by_turns(model, optimizer, kept, x, y):
    model[0].requires_grad_(False)
    a = classify(model, x, y)
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    b = classify(model, x * 2, y)
    model[2].requires_grad_(True)
    return train(optimizer, a + b)


@idiom
def frozen_before_backward(model, optimizer, kept, x, y):
    a = classify(model, x, y)
    model[0].requires_grad_(False)
    r = train(optimizer, a)
    model[0].requires_grad_(True)
    return r


@idiom
def projected_gradients(model, optimizer, kept, x, y):
    ps = list(model.parameters())
    out = model(x)
    g = [
        torch.cat([t.flatten() for t in torch.autograd.grad(loss, ps, retain_graph=True)])
        for loss in (F.cross_entropy(out, y), out.square().mean())
    ]
    if g[0] @ g[1] < 0:
        g[0] = g[0] - (g[0] @ g[1]) / g[1].norm() ** 2 * g[1]
    t = g[0] + g[1]
    at = 0
    for p in ps:
        p.grad = t[at : at + p.numel()].view_as(p)
        at += p.numel()
    optimizer.step()


@idiom
def flat_parameters(model, optimizer, kept, x, y):
    v = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(v.detach() * 0.99, model.parameters())
    return train(optimizer, classify(model, x, y))


@idiom
def update_through_data(model, optimizer, kept, x, y):
    model.zero_grad()
    classify(model, x, y).backward()
    for p in model.parameters():
        p.data = p.data - 0.1 * p.grad.data


@idiom
def gradients_through_data(model, optimizer, kept, x, y):
    for p in model.parameters():
        if p.grad is not None:
            p.grad.data.zero_()
    classify(model, x, y).backward()
    for p in model.parameters():
        p.grad.data = p.grad.data.clamp(-0.05, 0.05)
        p.grad += 0.01 * torch.randn_like(p)
    optimizer.step()


@idiom
def shuffled_by_numpy(model, optimizer, kept, x, y):
    a = x.numpy().copy()
    np.random.shuffle(a)
    return train(
        optimizer, classify(model, torch.as_tensor(a), y) + torch.tensor(np.random.rand(3)).float().sum()
    )


@idiom
def read_by_numpy(model, optimizer, kept, x, y):
    loss = classify(model, x, y)
    kept["a"] = float(np.mean(model(x).detach().numpy()))
    kept["b"] = np.asarray(model(x).argmax(1)).tolist()
    kept["c"] = math.exp(loss)
    return train(optimizer, loss * np.float32(0.5) * np.float64(1.5))


@idiom
def queue_of_features(model, optimizer, kept, x, y):
    q = kept.setdefault("q", torch.zeros(24, 3))
    p = kept.setdefault("p", torch.zeros(1, dtype=torch.long))
    z = model(x)
    loss = F.cross_entropy(z @ torch.cat([z.detach(), q.clone()]).T, torch.arange(8))
    i = int(p)
    q[i : i + 8] = z.detach()
    p[0] = (i + 8) % 24
    return train(optimizer, loss)


@idiom
def replay_buffer(model, optimizer, kept, x, y):
    b = kept.setdefault("b", [])
    b.append((x, y))
    xs, ys = zip(*random.choices(b, k=2), strict=True)
    return train(optimizer, classify(model, torch.cat(xs), torch.cat(ys)))


@idiom
def running_totals(model, optimizer, kept, x, y):
    loss = train(optimizer, classify(model, x, y))
    kept["t"] = kept.get("t", 0) + loss.detach()
    kept["n"] = kept.get("n", 0) + (model(x).argmax(1) == y).sum().item()
    kept["f"] = f"{loss:.2f} {loss.item():.2f}"


@idiom
def masks_by_class(model, optimizer, kept, x, y):
    z = model(x)
    z2 = z.clone()
    z2[y == 1] = z[y == 1] * 2
    z2[y == 2, 0] += 1
    return train(optimizer, F.cross_entropy(z2, y) + sum(z[y == c].mean() for c in y.unique().tolist()))


@idiom
def teacher_in_inference_mode(model, optimizer, kept, x, y):
    model.eval()
    with torch.inference_mode():
        t = model(x).softmax(1)
        kept["k"] = t.max().item()
    model.train()
    return train(optimizer, F.cross_entropy(model(x), t.clone()))


@idiom
def kept_from_inference_mode(model, optimizer, kept, x, y):
    with torch.inference_mode():
        kept["t"] = model(x)
    return train(optimizer, classify(model, x, y))


@idiom
def autocast_types(model, optimizer, kept, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        z = model(x)
        kept["d"] = (
            str(z.dtype) + str(torch.einsum("ij,kj->ik", x, x).dtype) + str(F.cross_entropy(z, y).dtype)
        )
    return train(optimizer, classify(model, x, y))


@idiom
def initialised_again(model, optimizer, kept, x, y):
    nn.init.xavier_uniform_(model[0].weight)
    nn.init.trunc_normal_(model[2].weight, std=0.1)
    nn.init.orthogonal_(model[0].weight)
    model[2].reset_parameters()
    return train(optimizer, classify(model, x, y))


@idiom
def new_layer_and_optimizer(model, optimizer, kept, x, y):
    head = nn.Linear(3, 3)
    o2 = optim.Adam(head.parameters())
    loss = train(optimizer, F.cross_entropy(head(model(x)), y))
    o2.step()
    kept["h"] = head
    kept["o"] = o2
    return loss


@idiom
def adversarial_steps(model, optimizer, kept, x, y):
    d = torch.zeros_like(x, requires_grad=True)
    for _ in range(3):
        classify(model, x + d, y).backward()
        d.data = (d + 0.1 * d.grad.tanh()).clamp(-0.2, 0.2)
        d.grad.zero_()
    return train(optimizer, classify(model, x + d.detach(), y))


@idiom
def inner_optimizer(model, optimizer, kept, x, y):
    d = torch.zeros(8, 6, requires_grad=True)
    oo = optim.SGD([d], 1.0, momentum=0.5)
    for _ in range(3):
        oo.zero_grad()
        classify(model, x + d, y).backward()
        oo.step()
    kept["d"] = d
    kept["g"] = d.grad
    return train(optimizer, classify(model, x, y))


@idiom
def averaged_model(model, optimizer, kept, x, y):
    a = kept["a"] = kept.get("a") or swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)
    )
    loss = train(optimizer, classify(model, x, y))
    a.update_parameters(model)
    return loss


@idiom
def plateau_scheduler(model, optimizer, kept, x, y):
    if not hasattr(optimizer, "sch"):
        optimizer.sch = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    loss = train(optimizer, classify(model, x, y))
    optimizer.sch.step(loss)
    kept["lr"] = optimizer.param_groups[0]["lr"]


@idiom
def pruning(model, optimizer, kept, x, y):
    kept["n"] = kept.get("n", 0) + 1
    if kept["n"] == 4:
        prune.l1_unstructured(model[0], "weight", 0.3)
    return train(optimizer, classify(model, x, y))


@idiom
def jacobian_and_hessian(model, optimizer, kept, x, y):
    j = torch.autograd.functional.jacobian(model, x[0], create_graph=True)
    h = torch.autograd.functional.hvp(lambda v: model(v).sin().sum(), x[0], x[1])[1]
    kept["h"] = h
    return train(optimizer, j.square().sum() / 9)


@idiom
def hessian_from_grad(model, optimizer, kept, x, y):
    optimizer.zero_grad()
    classify(model, x, y).backward(create_graph=True)
    ps = list(model.parameters())
    h = torch.autograd.grad([p.grad for p in ps], ps, [torch.ones_like(p) for p in ps])
    kept["h"] = h
    optimizer.step()
    optimizer.zero_grad()


@idiom
def contexts(model, optimizer, kept, x, y):
    with (
        torch.autograd.detect_anomaly(),
        torch.autograd.graph.save_on_cpu(),
        torch.device("cpu"),
        torch.profiler.record_function("a"),
    ):
        return train(optimizer, classify(model, x, y) + torch.ones(()))


@idiom
def counted_flops(model, optimizer, kept, x, y):
    with FlopCounterMode(display=False) as c:
        loss = train(optimizer, classify(model, x, y))
    kept["c"] = c.get_total_flops()
    return loss


@idiom
def legacy_constructors(model, optimizer, kept, x, y):
    t = torch.FloatTensor(8, 6).uniform_()
    u = torch.Tensor([1, 2, 3])
    w = x.new(8, 6).zero_()
    oh = torch.zeros(8, 3).scatter_(1, torch.LongTensor(y.tolist()).view(-1, 1), 1)
    return train(optimizer, ((model(x + t + w).type(torch.FloatTensor) * u - oh) ** 2).mean())


@idiom
def sorted_by_python(model, optimizer, kept, x, y):
    z = model(x)
    e = sorted(z[:, 0], key=float)[-2:]
    return train(optimizer, sum(e) + max(z[0]))


@idiom
def questions_about_a_tensor(model, optimizer, kept, x, y):
    z = model(x)
    kept["t"] = [
        torch.is_tensor(z),
        isinstance(z, torch.FloatTensor),
        z.type() == "torch.FloatTensor",
        z.is_contiguous(),
        z.T.is_contiguous(),
        len({z, z}),
        z.grad is None,
        z.element_size(),
        z.is_cuda,
    ]
    return train(optimizer, z.sum() / 9)


@idiom
def copies(model, optimizer, kept, x, y):
    z = model(x)
    kept["c"] = copy.copy(z.detach())
    kept["d"] = copy.deepcopy(z.detach())
    kept["p"] = pickle.loads(pickle.dumps(z.detach()))
    z2 = model(x).detach()
    z2.tag = 3
    kept["z"] = z2
    train(optimizer, z.sum() / 9)
    kept["tag"] = z2.tag


@idiom
def kept_views(model, optimizer, kept, x, y):
    z = model(x).detach().clone()
    kept["a"] = z
    kept["b"] = z[0]
    kept["w"] = model[0].weight.data
    kept["v"] = model[0].weight[0]
    loss = train(optimizer, classify(model, x, y))
    loss.item()
    kept["b"].zero_()


@idiom
def loss_summed_across_calls(model, optimizer, kept, x, y):
    kept["l"] = kept.get("l", 0) + classify(model, x, y)
    kept["n"] = kept.get("n", 0) + 1
    if kept["n"] % 3 == 0:
        train(optimizer, kept["l"])
        kept["l"] = 0


@idiom
def closure(model, optimizer, kept, x, y):
    def c():
        optimizer.zero_grad()
        loss = classify(model, x, y)
        loss.backward()
        return loss

    return optimizer.step(c)


@idiom
def other_precision(model, optimizer, kept, x, y):
    model.double()
    loss = classify(model, x.double(), y)
    optimizer.zero_grad()
    loss.backward()
    model.float()
    optimizer.step()
    return loss


@idiom
def dual_tensors(model, optimizer, kept, x, y):
    with forward_ad.dual_level():
        kept["t"] = forward_ad.unpack_dual(model(forward_ad.make_dual(x * 2, torch.ones_like(x)))).tangent
    return train(optimizer, classify(model, x, y))


@idiom
def transforms(model, optimizer, kept, x, y):
    kept["t"] = torch.func.jvp(model, (x * 2,), (x,))[1]
    out, f = torch.func.vjp(model, x * 3)
    kept["u"] = f(out)[0]
    return train(optimizer, classify(model, x, y) + kept["t"].sum() / 99)


@idiom
def policy_gradient(model, optimizer, kept, x, y):
    d = distributions.Normal(model(x), 1.0)
    a = d.rsample()
    c = distributions.Categorical(logits=a)
    k = c.sample()
    mv = distributions.MultivariateNormal(a, torch.eye(3))
    return train(
        optimizer,
        (-c.log_prob(k) * (k == y)).mean()
        + distributions.kl_divergence(d, distributions.Normal(0.0, 1.0)).mean()
        - mv.log_prob(a * 2).mean() / 9,
    )


@idiom
def nested_tensors(model, optimizer, kept, x, y):
    z = model(x)
    n = torch.nested.as_nested_tensor([z[:3], z[3:]], layout=torch.jagged)
    return train(optimizer, (n * 2).values().sin().sum() / 9)


@idiom
def quantised_tensors(model, optimizer, kept, x, y):
    z = torch.fake_quantize_per_tensor_affine(model(x), 0.01, 0, -128, 127)
    kept["q"] = torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).dequantize()
    return train(optimizer, F.cross_entropy(z, y))


@idiom
def queue_to_a_thread(model, optimizer, kept, x, y):
    q = queue.Queue()
    r = []
    t = threading.Thread(target=lambda: r.append(q.get().detach().sum().item()))
    t.start()
    z = model(x)
    q.put(z)
    t.join()
    kept["r"] = r
    return train(optimizer, F.cross_entropy(z, y))


@idiom
def tensors_as_integers(model, optimizer, kept, x, y):
    z = model(x)
    n = (y > 0).sum()
    i = z.sum(1).argmax()
    return train(
        optimizer,
        z[:n].sum() / 9
        + z[i].sum() / 9
        + z[[i, y[0]]].sum() / 9
        + torch.zeros(n).sum()
        + sum(1 for _ in range(n))
        + [1, 2, 3][y[0]]
        + z.repeat_interleave(y, 0).sum() / 9
        + F.one_hot(y).sum(),
    )


@idiom
def raw_memory(model, optimizer, kept, x, y):
    z = model(x).detach()
    t = torch.empty(0)
    t.set_(z * 2)
    kept["t"] = t
    kept["dl"] = torch.from_dlpack(z + 1)
    kept["v"] = z.view(torch.int32) >> 20
    return train(optimizer, classify(model, x, y))


@idiom
def assertions(model, optimizer, kept, x, y):
    loss = classify(model, x, y)
    kept["r"] = repr(loss.detach().round(decimals=2))
    assert not torch.isnan(loss)
    assert torch.allclose(loss, loss)
    torch.testing.assert_close(loss, loss)
    return train(optimizer, loss)


@idiom
def clipping_that_checks(model, optimizer, kept, x, y):
    optimizer.zero_grad()
    classify(model, x, y).backward()
    kept["n"] = nn.utils.clip_grad_norm_(model.parameters(), 0.1, float("inf"), error_if_nonfinite=True)
    optimizer.step()


@torch.library.custom_op("tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 2)


square.register_autograd(
    lambda ctx, dy: 2 * ctx.saved_tensors[0] * dy,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@idiom
def custom_operator(model, optimizer, kept, x, y):
    return train(optimizer, square(model(x)).mean())


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.filterwarnings("ignore")
@as_eager
def test_idiom(lib, name):
    model, kept = net(), {}
    optimizer = sgd(model)
    step = lib.compile(lambda x, y: IDIOMS[name](model, optimizer, kept, x, y))
    results = [step(*batch) for batch in batches(count=7)]
    return results, model, optimizer, kept, [p.grad for p in model.parameters()]
