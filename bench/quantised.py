"""LoRA on 512 tokens over a billion random 4-bit weights, in TinyLlama's shape.

    python bench/quantised.py [--engine eager] [--weights int8] [--layers N] [--checkpoints]

It prints the time of a step, and the most memory that the whole process has held.
"""

import argparse
import dataclasses
import functools
import resource
import time
from collections.abc import Callable

import peft
import torch
from torch import Tensor, nn
from torchao import quantization
from transformers import LlamaConfig, LlamaForCausalLM

import anfora.torch


@functools.cache
def few_rows(width: int, kind: str) -> Tensor:
    layer = nn.Linear(width, 256, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    if kind == "int8":
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer.weight if kind == "int8" else quantization.to_nf4(layer.weight.detach())


def random_weight(shape: torch.Size, kind: str) -> Tensor:
    """A few rows are quantised and repeated, as quantising all would take minutes and gigabytes."""
    few = few_rows(shape[1], kind)
    names, settings = few.__tensor_flatten__()
    times, inner = shape[0] // 256, {name: getattr(few, name) for name in names}
    for name, x in inner.items():
        inner[name] = x.clone() if name in ("nf4", "scaler_mean") else x.repeat(times, *[1] * (x.ndim - 1))
    if kind == "nf4":
        settings["n_blocks"] *= times
        settings["tensor_meta"] = dataclasses.replace(settings["tensor_meta"], original_shape=shape)
    return type(few).__tensor_unflatten__(inner, settings, shape, (shape[1], 1))


def model_of(layers: int, kind: str) -> nn.Module:
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_attention_heads=32,
        num_key_value_heads=4, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(random_weight(layer.weight.shape, kind), requires_grad=False)
        elif hasattr(layer, "weight"):
            layer.weight = nn.Parameter(torch.empty_like(layer.weight, device="cpu").normal_())
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def eager_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def step(ids: Tensor) -> Tensor:
        optimizer.zero_grad()
        (value := loss(model, ids)).backward()
        optimizer.step()
        return value.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["anfora", "eager"], default="anfora")
    parser.add_argument("--weights", choices=["nf4", "int8"], default="nf4")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--checkpoints", action="store_true", help="checkpoint each layer, as QLoRA does")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = model_of(args.layers, args.weights)
    count = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    if args.checkpoints:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    make = anfora.torch.train_step if args.engine == "anfora" else eager_step
    step, ids = make(model, optimizer, lambda m, ids: m(ids, labels=ids).loss), torch.randint(32000, (1, 512))
    for _ in range(2):
        start, loss = time.perf_counter(), float(step(ids))
        print(f"loss {loss:.4f} in {time.perf_counter() - start:.1f} s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{count / 1e9:.2f} billion {args.weights} weights; at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
