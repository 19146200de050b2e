"""The workloads' losses in plain JAX, over the PyTorch models' own weights.

One difference, in JAX's favour: `resnet` keeps no running statistics.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array, lax
from workloads import Workload

Weights = dict[str, Array]


def linear(w: Weights, name: str, x: Array) -> Array:
    y = x @ w[f"{name}.weight"].T
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def normalize(w: Weights, name: str, x: Array, axes: tuple[int, ...], eps: float) -> Array:
    centered = x - x.mean(axes, keepdims=True)
    scale = lax.rsqrt((centered**2).mean(axes, keepdims=True) + eps)
    return centered * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


def attend(q: Array, k: Array, v: Array, size: int, visible: Array) -> Array:
    q, k, v = (t.reshape(*t.shape[:2], -1, size).swapaxes(1, 2) for t in (q, k, v))
    k, v = (jnp.repeat(t, q.shape[1] // t.shape[1], axis=1) for t in (k, v))
    scores = jnp.where(visible, q @ k.swapaxes(2, 3) / size**0.5, -1e30)
    mixed = (jax.nn.softmax(scores) @ v).swapaxes(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


def causal(length: int) -> Array:
    return jnp.tril(jnp.ones((length, length), bool))


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def perceptron(w: Weights, prefix: str, x: Array) -> Array:
    for layer in (0, 2):
        x = jax.nn.relu(linear(w, f"{prefix}{layer}", x))
    return linear(w, f"{prefix}4", x)


def mlp(w: Weights, x: Array, y: Array) -> Array:
    return cross_entropy(perceptron(w, "", x), y)


def gpt(w: Weights, ids: Array, y: Array) -> Array:
    x = w["token.weight"][ids] + w["position"]
    for at in (f"blocks.{i}" for i in range(4)):
        qkv = linear(w, f"{at}.qkv", normalize(w, f"{at}.norm1", x, (-1,), 1e-5))
        x += linear(w, f"{at}.out", attend(*jnp.split(qkv, 3, -1), 32, causal(64)))
        up = linear(w, f"{at}.up", normalize(w, f"{at}.norm2", x, (-1,), 1e-5))
        x += linear(w, f"{at}.down", jax.nn.gelu(up, approximate=False))
    return cross_entropy(normalize(w, "norm", x, (-1,), 1e-5) @ w["token.weight"].T, y)


def bert(w: Weights, ids: Array, mask: Array, y: Array) -> Array:
    table = "bert.embeddings.{}_embeddings.weight".format
    x = w[table("word")][ids] + w[table("position")][:64] + w[table("token_type")][0]
    x = normalize(w, "bert.embeddings.LayerNorm", x, (-1,), 1e-12)
    for at in (f"bert.encoder.layer.{i}" for i in range(6)):
        q, k, v = (linear(w, f"{at}.attention.self.{n}", x) for n in ("query", "key", "value"))
        mixed = attend(q, k, v, 32, mask[:, None, None, :] > 0)
        x += linear(w, f"{at}.attention.output.dense", mixed)
        x = normalize(w, f"{at}.attention.output.LayerNorm", x, (-1,), 1e-12)
        up = jax.nn.gelu(linear(w, f"{at}.intermediate.dense", x), approximate=False)
        x += linear(w, f"{at}.output.dense", up)
        x = normalize(w, f"{at}.output.LayerNorm", x, (-1,), 1e-12)
    return cross_entropy(linear(w, "classifier", jnp.tanh(linear(w, "bert.pooler.dense", x[:, 0]))), y)


def lora(w: Weights, ids: Array) -> Array:
    angle = jnp.arange(64)[:, None, None] * 10000.0 ** (-jnp.arange(32) / 32)

    def rotate(x: Array) -> Array:
        a, b = jnp.split(x.reshape(*x.shape[:2], -1, 64), 2, -1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)

    def rms(name: str, x: Array) -> Array:
        return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def adapted(name: str, x: Array) -> Array:
        return linear(w, f"{name}.base", x) + x @ w[f"{name}.a"].T @ w[f"{name}.b"].T

    x = w["model.embed_tokens.weight"][ids]
    for at in (f"model.layers.{i}" for i in range(8)):
        h = rms(f"{at}.input_layernorm", x)
        q, k = adapted(f"{at}.self_attn.q_proj", h), linear(w, f"{at}.self_attn.k_proj", h)
        mixed = attend(rotate(q), rotate(k), adapted(f"{at}.self_attn.v_proj", h), 64, causal(64))
        x += linear(w, f"{at}.self_attn.o_proj", mixed)
        h = rms(f"{at}.post_attention_layernorm", x)
        gated = jax.nn.silu(linear(w, f"{at}.mlp.gate_proj", h)) * linear(w, f"{at}.mlp.up_proj", h)
        x += linear(w, f"{at}.mlp.down_proj", gated)
    return cross_entropy(rms("model.norm", x)[:, :-1] @ w["model.embed_tokens.weight"].T, ids[:, 1:])


def resnet(w: Weights, x: Array, y: Array) -> Array:
    def conv_norm(name: str, x: Array, stride: int) -> Array:
        kernel = w[f"{name}.0.weight"].transpose(2, 3, 1, 0)
        padding = [(kernel.shape[0] // 2,) * 2] * 2
        x = lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return normalize(w, f"{name}.1", x, (0, 1, 2), 1e-5)

    x = jax.nn.relu(conv_norm("0", x.transpose(0, 2, 3, 1), 1))
    for at in range(2, 11):
        stride = 2 if f"{at}.skip.0.weight" in w else 1
        skip = conv_norm(f"{at}.skip", x, stride) if stride > 1 else x
        first = jax.nn.relu(conv_norm(f"{at}.first", x, stride))
        x = jax.nn.relu(conv_norm(f"{at}.second", first, 1) + skip)
    return cross_entropy(linear(w, "13", x.mean((1, 2))), y)


def lstm(w: Weights, ids: Array, y: Array) -> Array:
    def layer(n: int, xs: Array) -> Array:
        def cell(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            i, f, g, o = jnp.split(x + h @ w[f"lstm.weight_hh_l{n}"].T, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        gates = xs @ w[f"lstm.weight_ih_l{n}"].T + w[f"lstm.bias_ih_l{n}"] + w[f"lstm.bias_hh_l{n}"]
        return lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, gates)[1]

    return cross_entropy(linear(w, "head", layer(1, layer(0, w["token.weight"][ids.T]))), y.T)


def ctr(w: Weights, ids: Array, y: Array) -> Array:
    deep = perceptron(w, "mlp.", w["deep.weight"][ids].reshape(len(ids), -1))
    return optax.sigmoid_binary_cross_entropy((w["wide.weight"][ids].sum(1) + deep)[:, 0], y).mean()


def pinn(w: Weights, x: Array, t: Array) -> Array:
    def u(x: Array, t: Array) -> Array:
        h = jnp.concatenate([x, t], 1)
        for layer in (0, 2, 4, 6):
            h = jnp.tanh(linear(w, str(layer), h))
        return t * linear(w, "8", h) - jnp.sin(jnp.pi * x)

    ones = jnp.ones_like(x)
    (value, u_x), (_, u_xx) = jax.jvp(lambda x: jax.jvp(lambda x: u(x, t), (x,), (ones,)), (x,), (ones,))
    u_t = jax.jvp(lambda t: u(x, t), (t,), (ones,))[1]
    return ((u_t + value * u_x - 0.01 * u_xx) ** 2).mean()


LOSSES = {loss.__name__: loss for loss in (mlp, gpt, bert, lora, resnet, lstm, ctr, pinn)}


def twin_optimizer(optimizer: torch.optim.Optimizer) -> optax.GradientTransformation:
    group = optimizer.param_groups[0]
    if isinstance(optimizer, torch.optim.SGD):
        return optax.sgd(group["lr"], group["momentum"])
    if isinstance(optimizer, torch.optim.AdamW):
        return optax.adamw(group["lr"], weight_decay=group["weight_decay"])
    return optax.rmsprop(
        group["lr"], group["alpha"], group["eps"], eps_in_sqrt=False, centered=group["centered"]
    )


def stepper(name: str, workload: Workload) -> Callable[[int], float]:
    named = dict(workload.model.named_parameters())
    trained, frozen = (
        {n: jnp.array(p.detach().numpy()) for n, p in named.items() if p.requires_grad == wanted}
        for wanted in (True, False)
    )
    batches = [tuple(jnp.array(t.numpy()) for t in batch) for batch in workload.batches]
    optimizer = twin_optimizer(workload.optimizer)
    state = (trained, optimizer.init(trained))

    def update(state: tuple, frozen: Weights, batch: tuple[Array, ...]) -> tuple[tuple, Array]:
        weights, slots = state
        loss, grads = jax.value_and_grad(lambda w: LOSSES[name](w | frozen, *batch))(weights)
        changes, slots = optimizer.update(grads, slots, weights)
        return (optax.apply_updates(weights, changes), slots), loss

    compiled = jax.jit(update, donate_argnums=0)

    def step(index: int) -> float:
        nonlocal state
        state, loss = compiled(state, frozen, batches[index])
        return float(loss)

    return step
