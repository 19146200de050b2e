"""Steps in which the data decides how much work there is, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import anfora.torch


def trained(model, loss_fn, batches, **options):
    """Asserts that a compiled step gives eager's losses and updates, and gives its programs as text."""
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    optimizer, other = (torch.optim.SGD(m.parameters(), 0.01) for m in (model, twin))
    step = anfora.torch.train_step(model, optimizer, loss_fn, strict=True, **options)
    for batch in batches:
        other.zero_grad()
        (expected := loss_fn(twin, *batch)).backward()
        other.step()
        torch.testing.assert_close(step(*batch), expected.detach(), rtol=1e-4, atol=1e-5)
    for found, wanted, first in zip(*(m.parameters() for m in (model, twin, start)), strict=True):
        change = float((wanted - first).abs().max())
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-3 * change + 1e-8)
    return step.explain(*batches[-1])


def skipping(text):
    """The share of the large matmuls that skip rows."""
    lines = [line.split() for line in text.splitlines() if line.lstrip().startswith("matmul []")]
    large = [words for words in lines if torch.tensor(list(map(int, words[3].split("x")))).prod() >= 1 << 22]
    return sum("where" in words for words in large) / len(large)


def bert(**settings):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    return hf.BertConfig(
        vocab_size=500, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes | settings
    )


def sentences():
    """Padded on the right, on the left, and with holes. In the last two, the first token may be padding."""
    positions, lengths = torch.arange(48), torch.tensor([[48], [1], [7], [30], [47], [16], [2], [25]])
    masks = [
        positions < lengths,
        positions >= 48 - lengths,
        torch.rand(8, 48) < 0.5,
        positions < lengths.flip(0),
    ]
    return [(torch.randint(500, (8, 48)), mask.long()) for mask in masks]


def classified(model, ids, mask):
    return model(ids, mask, labels=ids[:, 0] % 2).loss


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_is_skipped(attention):
    model = hf.BertForSequenceClassification(bert(attn_implementation=attention))
    assert skipping(trained(model, classified, sentences())) == 1


def test_skipping_can_be_switched_off():
    model = hf.BertForSequenceClassification(bert())
    assert skipping(trained(model, classified, sentences(), disable=["live_rows"])) == 0


@pytest.mark.parametrize(("epsilon", "skips"), [(1e-6, True), (0, False)])
def test_a_mean_over_the_tokens_skips_padding_unless_it_could_hold_nan(epsilon, skips):
    def loss(model, ids, mask):
        tokens = model[1](model[0](ids, mask).last_hidden_state)
        tokens = tokens / (tokens.square().sum(-1, keepdim=True) + epsilon).sqrt()
        return ((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).sin().sum()

    model = nn.ModuleList([hf.BertModel(bert(), add_pooling_layer=False), nn.Linear(128, 128, bias=False)])
    assert skipping(trained(model, loss, sentences())) == skips


def test_a_result_keeps_its_padded_rows():
    model = hf.BertModel(bert()).eval()
    run = anfora.torch.compile(lambda ids, mask: model(ids, mask).last_hidden_state, strict=True)
    with torch.no_grad():
        for batch in sentences():
            torch.testing.assert_close(run(*batch), model(*batch).last_hidden_state, rtol=1e-4, atol=1e-4)


def test_batch_norm_sees_the_rows_that_the_loss_ignores():
    model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 128))
    batches = [(torch.randn(512, 128), torch.randint(-128, 128, (512,)).clamp(min=-1)) for _ in range(3)]
    text = trained(
        model, lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=-1), batches, disable=["blocks"]
    )
    assert skipping(text) == 3 / 5


def test_skipping_leaves_dropout_its_masks():
    losses, start, batches = [], hf.BertForSequenceClassification(bert()), sentences()
    for disable in ([], ["live_rows"]):
        model = copy.deepcopy(start)
        for layer in model.modules():
            layer.p = 0.3
        step = anfora.torch.train_step(
            model, torch.optim.SGD(model.parameters(), 0.01), classified, disable=disable
        )
        torch.manual_seed(1)
        losses.append(torch.stack([step(*batch) for batch in batches]))
    torch.testing.assert_close(*losses)


def test_ignored_labels_are_skipped():
    config = hf.LlamaConfig(
        vocab_size=8192, hidden_size=64, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    ids, positions = torch.randint(8192, (4, 128)), torch.arange(128)
    ignored = [positions < torch.tensor([[0], [128], [100], [31]]), torch.rand(4, 128) < 0.85, positions < 0]
    batches = [(ids, ids.masked_fill(mask, -100)) for mask in ignored]
    text = trained(hf.LlamaForCausalLM(config), lambda m, ids, labels: m(ids, labels=labels).loss, batches)
    assert skipping(text) == 1


def test_experts_multiply_only_their_own_tokens():
    config = hf.MixtralConfig(
        vocab_size=100, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=1, num_local_experts=12, use_cache=False, experts_implementation="grouped_mm",
    )  # fmt: skip
    # One token over and over leaves most experts idle.
    batches = [(torch.randint(100, (3, 40)),), (torch.full((3, 40), 7),), (torch.randint(100, (2, 9)),)]
    text = trained(hf.MixtralForCausalLM(config), lambda m, ids: m(ids, labels=ids).loss, batches)
    assert text.count(" in 12 groups ") >= 8


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("how", ["amax", "amin", "prod", "mean"])
def test_scatters_of_many_rows_with_ties(how, include_self):
    def loss(layer, x, targets):
        messages, indices = layer(x).relu(), targets[:, None].expand(-1, 8)
        start = layer(x[:50_000]).relu()
        return start.scatter_reduce(0, indices, messages, how, include_self=include_self).sin().mean()

    trained(nn.Linear(8, 8), loss, [(torch.randn(100_000, 8), torch.randint(50_000, (100_000,)))])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_many_bags_with_repeats_and_empty_ones(mode):
    def batch():
        sizes = torch.randint(5, (40_000,))
        return torch.randint(50, (int(sizes.sum()),)), sizes.cumsum(0) - sizes

    model = nn.EmbeddingBag(50, 4, mode=mode, padding_idx=3)
    model.weight.data.round_()
    trained(model, lambda bags, ids, offsets: bags(ids, offsets).sin().mean(), [batch(), batch()])


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool1d, F.adaptive_max_pool1d])
def test_long_adaptive_pools(pool):
    model = nn.ParameterList([torch.randn(1, 2, 200_003)])
    trained(model, lambda model, scale: (pool(model[0], 70_001) * scale).sum(), [(torch.randn(70_001),)])


@pytest.mark.parametrize("transform", [torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft])
def test_transforms_of_a_long_prime_length(transform):
    def apply(x):
        return transform(x, n=100_003, norm="ortho")

    x = torch.randn(2, 90_000)
    torch.testing.assert_close(anfora.torch.compile(apply, strict=True)(x), apply(x), rtol=0, atol=2e-5)


def test_a_shortage_of_memory_names_the_line():
    def apply(x):
        pairs = x[:, None] - x
        return (pairs @ pairs).sum()

    line = apply.__code__.co_firstlineno
    with pytest.raises(anfora.Error, match=rf"test_ragged.py:({line + 1}|{line + 2}).*not enough memory"):
        anfora.torch.compile(apply, strict=True)(torch.randn(1 << 20))


def test_an_onnx_file_skips_its_padding(tmp_path):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = hf.BertForSequenceClassification(bert())

        def forward(self, ids, mask):
            return self.bert(ids, mask).logits

    net, batches = Logits().eval(), [(ids, mask, ids[:, 0] % 2) for ids, mask in sentences()]
    torch.onnx.export(net, batches[0][:2], tmp_path / "net.onnx", optimize=False, verbose=False)
    trainer = anfora.Trainer(
        anfora.load(tmp_path / "net.onnx"), loss="cross-entropy", optimizer=anfora.optim.SGD(lr=0.01)
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for ids, mask, labels in batches:
        optimizer.zero_grad()
        (expected := F.cross_entropy(net(ids, mask), labels)).backward()
        optimizer.step()
        assert trainer.step(ids.numpy(), mask.numpy(), labels.numpy()) == pytest.approx(expected.item(), 1e-4)
    assert trainer.explain(*(x.numpy() for x in batches[0])).count(" where b") >= 30
