"""Stock models under autocast, whose gradients must be about as near to those in f64 as eager's are."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import anfora.torch


def next_token(model, ids, mask=None):
    return model(
        input_ids=ids, attention_mask=mask, labels=ids if mask is None else ids.where(mask, -100)
    ).loss


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def tokens(scale, padded=False):
    ids = torch.randint(251 * scale - 1, (2 * scale, 70 * scale))
    lengths = torch.linspace(ids.shape[1], 5, len(ids))[:, None]
    return (ids, torch.arange(ids.shape[1]) < lengths) if padded else (ids,)


def gpt2(scale):
    config = transformers.GPT2Config(
        vocab_size=251 * scale - 1, n_embd=64 * scale, n_head=2, n_layer=2, use_cache=False,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config), next_token, tokens(scale)


def bert(scale):
    config = transformers.BertConfig(
        vocab_size=251 * scale - 1, hidden_size=64 * scale, num_attention_heads=4, num_hidden_layers=2,
        intermediate_size=128 * scale, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
        max_position_embeddings=70 * scale,
    )  # fmt: skip
    return transformers.BertForMaskedLM(config), next_token, tokens(scale, padded=True)


def llama(scale):
    config = transformers.LlamaConfig(
        vocab_size=251 * scale - 1, hidden_size=64 * scale, intermediate_size=96 * scale, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config), next_token, tokens(scale)


def gemma(scale):
    """Its heads are wide, and its length suits cuDNN."""
    config = transformers.GemmaConfig(
        vocab_size=251, hidden_size=32 * scale, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2 * scale, num_key_value_heads=scale, head_dim=256, use_cache=False,
    )  # fmt: skip
    return transformers.GemmaForCausalLM(config), next_token, (torch.randint(251, (scale, 512)),)


def convnet(scale):
    def block(inputs, outputs, *settings, **options):
        return (
            nn.Conv2d(inputs, outputs, *settings, bias=False, **options),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )

    width = 8 * scale
    model = nn.Sequential(
        *block(3, width, 7, 2, 3), nn.MaxPool2d(3, 2, 1), *block(width, width, 3, 1, 1, groups=width),
        *block(width, 2 * width, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10),
    )  # fmt: skip
    return (
        model,
        classify,
        (torch.randn(4 * scale, 3, 24 * scale, 24 * scale) + 1, torch.randint(10, (4 * scale,))),
    )


def pointwise(scale):
    """Its matmuls have enough results to take epilogues, and its sizes leave every tile's edge ragged."""
    narrow, wide = 24 * scale, 136 * scale
    model = nn.Sequential(
        nn.Conv2d(narrow, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU(), nn.Conv2d(wide, narrow, 1),
        nn.Conv2d(narrow, wide, 1), nn.GELU(), nn.Conv2d(wide, narrow, 2, 2), nn.AdaptiveAvgPool2d(1),
        nn.Flatten(), nn.Linear(narrow, 10),
    )  # fmt: skip
    return model, classify, (torch.randn(9, narrow, 58, 62) + 1, torch.randint(10, (9,)))


MODELS = {make.__name__: make for make in (gpt2, bert, llama, gemma, convnet, pointwise)}


def check(name, dtype, device, scale):
    with torch.device(device):
        model, loss, batch = MODELS[name](scale)
    # Without a factor, f16's gradients would be subnormal.
    scaled = torch.autocast(device, dtype)(lambda *arguments: 1024 * loss(*arguments))
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    (1024 * loss(exact, *(x.double() if x.is_floating_point() else x for x in batch))).backward()
    expected = scaled(eager, *batch)
    expected.backward()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9, momentum=0.9)
    found = anfora.torch.train_step(model, optimizer, scaled, strict=True)(*batch)
    torch.testing.assert_close(found, expected.detach(), rtol=torch.finfo(dtype).eps, atol=0)

    errors = []
    for ours, theirs, right in zip(model.parameters(), eager.parameters(), exact.parameters(), strict=True):
        errors.append(
            [(x - right.grad).norm().item() for x in (optimizer.state[ours]["momentum_buffer"], theirs.grad)]
        )
    ours, theirs = torch.tensor(errors).T
    assert ours.norm() <= 1.25 * theirs.norm()
    assert (ours <= 2.5 * theirs + 0.01 * theirs.norm()).all(), errors
    for ours, right in zip(model.buffers(), exact.buffers(), strict=True):
        torch.testing.assert_close(ours.to(right.dtype), right, rtol=1e-2, atol=1e-3)
