"""Stock models, unchanged but small, agree with eager PyTorch in loss and weight change over three steps."""

from functools import partial

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn, randint, randn
from torch_support import Twins, holding, weighted
from torch_survey import VOCABULARY, classified_text, predicted_text, train, translated_text

WIDTH = 16
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {
    "vocab_size": VOCABULARY, "d_model": WIDTH, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


TRANSFORMERS = {
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **NO_DROPOUT, intermediate_size=24)),
        classified_text,
    ),
    "distilbert": (
        lambda: hf.DistilBertForMaskedLM(
            hf.DistilBertConfig(**SIZES, hidden_dim=24, dropout=0.0, attention_dropout=0.0)
        ),
        predicted_text,
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
        predicted_text,
    ),
    "llama": (llama, predicted_text),
    "lora": (
        lambda: peft.get_peft_model(
            llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        ),
        predicted_text,
    ),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=3)),
        predicted_text,
    ),
    "bloom": (lambda: hf.BloomForCausalLM(hf.BloomConfig(**SIZES)), predicted_text),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=WIDTH,
                d_kv=8,
                d_ff=24,
                num_layers=1,
                num_heads=2,
                dropout_rate=0.0,
                decoder_start_token_id=0,
            )
        ),
        translated_text,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, intermediate_size=24, image_size=8, patch_size=4)
        ),
        lambda step: {"pixel_values": randn(2 + step, 3, 8, 8), "labels": randint(2, (2 + step,))},
    ),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=4, max_source_positions=5)
        ),
        lambda step: {"input_features": randn(2, 4, 10), "labels": randint(3, VOCABULARY, (2, 4 + step))},
    ),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    make, batch = TRANSFORMERS[name]
    twins = Twins(make().train(), lambda model, **batch: model(**batch).loss, strict=True)
    for step in range(3):
        twins.train(**batch(step))
    assert twins.step.captures == 2


@pytest.mark.parametrize("name", ["deberta-v2", "fnet", "wav2vec2", "timm/swin"])
def test_some_of_the_survey(name):
    assert train(name) == 2


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050", "test_efficientnet"])
def test_timm(name):
    model = timm.create_model(name, num_classes=5)
    # A small rate, since batch norm over few values soon magnifies any difference in rounding.
    twins = Twins(model, lambda m, x, y: F.cross_entropy(m(x), y), partial(torch.optim.SGD, lr=1e-3))
    twins.train(randn(4, 3, 64, 64), randint(5, (4,)), steps=3)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()
            )

        self.down = nn.ModuleList([block(1, 4), block(4, 8), block(8, 8)])
        self.widen = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList([block(16, 4), block(8, 4)])
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        x = self.up[0](torch.cat([middle, self.widen(self.down[2](F.avg_pool2d(middle, 2)))], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(self.up[1](torch.cat([top, x], 1)))


def test_unet():
    twins = Twins(UNet(), lambda m, x, y: F.cross_entropy(m(x), y))
    for size in (8, 12, 16):
        twins.train(randn(2, 1, size, size), randint(3, (2, size, size)))


@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
        partial(nn.LSTM, proj_size=2, bias=False),
        partial(nn.GRU, num_layers=2, bidirectional=True),
        partial(nn.GRU, bias=False, batch_first=True),
        partial(nn.RNN, nonlinearity="relu", bidirectional=True),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(make):
    def loss(model, x):
        outputs, state = model(x)
        return weighted(outputs) + weighted(model(x, state)[1][-1])

    twins = Twins(make(3, 4), loss)
    for length in (5, 3, 4):
        twins.train(randn(length, 2, 3))


def test_transformer_with_masks():
    model = holding(net=nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True))

    def loss(m, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return weighted(m.net(source, target, tgt_mask=causal, src_key_padding_mask=padding)) / 10

    Twins(model, loss).train(
        randn(2, 5, 8), randn(2, 4, 8), torch.arange(5) > torch.tensor([[2], [4]]), steps=3
    )
