"""Libraries whose Python does more in a step than call operators train as they do in eager PyTorch."""

from unittest import mock

import accelerate
import diffusers
import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf
from lightning.pytorch.plugins.environments import LightningEnvironment
from timm.data import Mixup
from torch import nn, randint, randn
from torch_loops import as_eager, batches, classify, net, sgd

# It scripts a class as it is imported, and PyTorch 2.16 has no TorchScript.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import torch_geometric

NO_DROPOUT = dict.fromkeys(
    ["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout", "feat_proj_dropout"], 0.0
)


def losses_of(step, make_batch, count=5):
    return [step(**make_batch()) for _ in range(count)]


@as_eager
def test_whisper_with_specaugment_and_layer_drop(lib):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 2), ("ffn_dim", 24), ("attention_heads", 2), ("layerdrop", 0.3)]
    }
    tokens = {
        "vocab_size": 20,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
    }
    masks = {
        "apply_spec_augment": True,
        "mask_time_prob": 0.3,
        "mask_time_length": 2,
        "mask_feature_prob": 0.3,
        "mask_feature_length": 1,
    }
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(d_model=16, num_mel_bins=4, max_source_positions=10, **sizes, **tokens, **masks)
    ).train()
    step = lib.train_step(model, sgd(model), lambda m, **batch: m(**batch).loss, strict=True)
    return losses_of(
        step, lambda: {"input_features": randn(2, 4, 20), "labels": randint(3, 20, (2, 4))}
    ), model


@as_eager
def test_wav2vec2_with_specaugment_and_layer_drop(lib):
    front = {
        "conv_dim": (8, 8),
        "conv_stride": (2, 2),
        "conv_kernel": (4, 2),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    }
    sizes = {
        "vocab_size": 9,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    config = hf.Wav2Vec2Config(
        **front,
        **sizes,
        **NO_DROPOUT,
        layerdrop=0.3,
        mask_time_prob=0.3,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )
    model = hf.Wav2Vec2ForCTC(config).train()
    step = lib.train_step(
        model, torch.optim.SGD(model.parameters(), 0.01), lambda m, **batch: m(**batch).loss
    )
    return losses_of(step, lambda: {"input_values": randn(2, 80), "labels": randint(1, 9, (2, 4))}), model


@as_eager
def test_peft_adapters_disabled_merged_and_scaled(lib):
    config = hf.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(r=2, init_lora_weights=False))

    def plain_loss(m, ids):
        return m(input_ids=ids, labels=ids).loss

    def against_the_base(m, ids):
        with torch.no_grad(), m.disable_adapter():
            reference = m(input_ids=ids).logits
        return plain_loss(m, ids) + F.mse_loss(m(input_ids=ids).logits, reference)

    optimizer, evaluate, seen = sgd(model), lib.eval_step(model, plain_loss), []
    steps = [lib.train_step(model, optimizer, loss, strict=True) for loss in (plain_loss, against_the_base)]
    for at in range(12):
        ids = randint(20, (2, 5))
        seen += [steps[at % 4 == 3](ids), evaluate(ids)]
        if at == 5:
            with model.disable_adapter():
                seen.append(evaluate(ids))
            model.merge_adapter()
            seen.append(evaluate(ids))
            model.unmerge_adapter()
        for layer in model.modules() if at == 8 else ():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scale_layer(3.0)
    return seen, model


@as_eager
def test_a_diffusion_scheduler(lib):
    blocks = {
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "block_out_channels": (8,),
    }
    model = diffusers.UNet2DModel(
        8, 1, 1, layers_per_block=1, norm_num_groups=2, attention_head_dim=4, **blocks
    )
    scheduler = diffusers.DDPMScheduler(50)

    def loss(m, images):
        noise, times = torch.randn_like(images), randint(50, (len(images),))
        return F.mse_loss(m(scheduler.add_noise(images, noise, times), times).sample, noise)

    step = lib.train_step(model, sgd(model), loss, strict=True)
    losses = losses_of(step, lambda: {"images": randn(2, 1, 8, 8)})
    return losses, model, scheduler.step(randn(1, 1, 8, 8), 9, randn(1, 1, 8, 8)).prev_sample


@pytest.mark.parametrize("cutmix", [0.0, 1.0])
@as_eager
def test_mixup(lib, cutmix):
    model, mix = nn.Sequential(nn.Flatten(), nn.Linear(36, 3)), Mixup(0.8, cutmix, num_classes=3)
    step = lib.train_step(model, sgd(model), lambda m, x, y: classify(m, *mix(x, y)), strict=True)
    return losses_of(step, lambda: {"x": randn(4, 1, 6, 6), "y": randint(3, (4,))}, 8), model


@as_eager
def test_metrics(lib):
    model = net()
    metrics = torchmetrics.MetricCollection(
        [torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.AUROC("multiclass", num_classes=3)]
    )
    mean = torchmetrics.MeanMetric()

    def loss(m, x, y):
        metrics.update((logits := m(x)).detach(), y)
        return [value := F.cross_entropy(logits, y), mean(value.detach())][0]

    step = lib.train_step(model, sgd(model), loss)
    return [step(*batch) for batch in batches(count=6)], metrics.compute(), mean.compute()


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
@as_eager
def test_graphs_of_other_sizes(lib, layer):
    model = getattr(torch_geometric.nn, layer)(4, 3)
    step = lib.train_step(
        model, sgd(model), lambda m, graph: F.cross_entropy(m(graph.x, graph.edge_index), graph.y)
    )
    graphs = [
        torch_geometric.data.Data(randn(n, 4), randint(n, (2, 3 * n)), y=randint(3, (n,)))
        for n in (5, 5, 7, 9)
    ]
    return list(map(step, graphs)), model


@as_eager
def test_accelerate_accumulates_and_schedules(lib):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, schedule = accelerator.prepare(
        model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    )

    @lib.compile
    def step(x, y):
        with accelerator.accumulate(model):
            accelerator.backward(loss := classify(model, x, y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return loss

    losses = [step(*batch) for batch in batches(count=8)]
    plain = lib.train_step(model, optimizer, classify, strict=True)
    return losses, [plain(*batch) for batch in batches(count=4)], model, schedule.get_last_lr()


@as_eager
def test_lightning_counts_the_steps_of_its_optimizer(lib):
    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization, self.step = net(), False, None

        def training_step(self, batch, _):
            self.step = self.step or lib.train_step(self.net, self.optimizers(), classify, strict=True)
            self.log("loss", self.step(*batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    learner, trainer = (
        Learner(),
        lightning.Trainer(
            accelerator="cpu", max_steps=7, max_epochs=2, plugins=[LightningEnvironment()], **quiet
        ),
    )
    trainer.fit(learner, torch.utils.data.DataLoader(batches(), batch_size=None))
    return learner, trainer.global_step, trainer.callback_metrics["loss"]
