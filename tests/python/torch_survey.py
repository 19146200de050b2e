"""Trains many stock architectures, shrunk but otherwise unchanged, compiled and in eager PyTorch.

python tests/python/torch_survey.py [--device cuda] [NAME ...]

Each takes three steps on batches of three shapes, and must agree in its losses and weight changes.
"""

import argparse
import logging
import signal
import sys
import time
import traceback
import warnings
from functools import partial

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn, randint, randn
from torch.utils._pytree import tree_map_only
from torch_support import Twins, eager_step, sgd

import anfora

VOCABULARY, SECONDS = 40, 120

# Whichever of these a configuration has, it gets.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["pooler_hidden_size", "projection_dim", "output_hidden_size", "emb_dim"], 16),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"], 24),
    **dict.fromkeys(["hidden_dim", "d_inner"], 24),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers", "n_layer", "n_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head", "n_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "rotary_dim", "sliding_window", "patch_size"], 4),
    "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "image_size": 16,
    "decoder_start_token_id": 1, "apply_spec_augment": False,
}  # fmt: skip


def small(kind, **settings):
    defaults = hf.AutoConfig.for_model(kind).to_dict()
    shrunk = {name: value for name, value in SMALL.items() if name in defaults}
    chances = [n for n, v in defaults.items() if "drop" in n and isinstance(v, float | int) and 0 < v < 1]
    return hf.AutoConfig.for_model(kind, **shrunk | dict.fromkeys(chances, 0.0) | settings)


def text(step):
    """Nothing is padded in the first batch. The later ones have other sizes."""
    rows, length = 2 + step, 6 + step
    mask = (torch.arange(length) < length - step * torch.arange(rows)[:, None] // 2).long()
    return {"input_ids": randint(3, VOCABULARY, (rows, length)) * mask, "attention_mask": mask}


def classified_text(step):
    return {**text(step), "labels": randint(2, (2 + step,))}


def predicted_text(step):
    batch = text(step)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def translated_text(step):
    return {**text(step), "labels": randint(3, VOCABULARY, (2 + step, 4))}


def images(step, side=16):
    return {"pixel_values": randn(2 + step, 3, side, side), "labels": randint(2, (2 + step,))}


def sounds(step):
    return {"input_values": randn(2 + step, 90 + 7 * step), "labels": randint(2, (2 + step,))}


def spectra(step):
    return {"input_values": randn(2 + step, 16, 12), "labels": randint(2, (2 + step,))}


def segmented_images(step):
    return {**images(step), "labels": randint(2, (2 + step, 16, 16))}


def videos(step):
    return {**images(step), "pixel_values": randn(2 + step, 4, 3, 16, 16)}


def pairs(step):
    return {**text(step), "pixel_values": images(step)["pixel_values"], "return_loss": True}


STAGES = {
    "depths": [2, 1],
    "hidden_sizes": [8, 16],
    "num_stages": 2,
    "out_features": None,
    "out_indices": None,
}
WINDOWS = {"depths": [2, 2], "num_heads": [2, 2], "embed_dim": 8, "window_size": 2, "patch_size": 2,
           "out_features": None, "out_indices": None}  # fmt: skip
WAVES = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3], "num_conv_pos_embeddings": 4,
         "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8}  # fmt: skip
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
LATENT = {"first_k_dense_replace": 0, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "q_lora_rank": 8,
          "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}  # fmt: skip
PYRAMID = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16],
           "patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2],
           "decoder_hidden_size": 8}  # fmt: skip
SETTINGS = {
    "deberta": RELATIVE, "deberta-v2": RELATIVE | {"position_buckets": 4}, "gpt_neox": {"rotary_pct": 0.5},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 4}, "longformer": {"attention_window": 4},
    "codegen": {"n_head": 4}, "mamba": {"state_size": 4, "time_step_rank": 2, "intermediate_size": 32},
    "convnext": STAGES | {"patch_size": 2}, "convnextv2": STAGES | {"patch_size": 2}, "resnet": STAGES,
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "swin": WINDOWS, "swinv2": WINDOWS, "wav2vec2": WAVES, "hubert": WAVES, "wavlm": WAVES,
    "wav2vec2-conformer": WAVES | {"conv_depthwise_kernel_size": 3}, "rwkv": {"num_hidden_layers": 2,
    "attention_hidden_size": 16}, "mamba2": {"head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 4},
    "deepseek_v3": LATENT, "audio-spectrogram-transformer": {"num_mel_bins": 12, "max_length": 16,
    "frequency_stride": 2, "time_stride": 2}, "segformer": PYRAMID, "videomae": {"num_frames": 4},
    "longt5": {"local_radius": 2, "encoder_attention_type": "transient-global", "global_block_size": 2,
    "decoder_start_token_id": 1},
    "yolos": {"image_size": [16, 16], "num_detection_tokens": 3},
    **{kind: {"layer_types": ["sliding_attention"]} for kind in ("gemma2", "gemma3_text", "gpt_oss")},
    **{kind: {"layer_types": ["full_attention"]} for kind in ("qwen2", "qwen3", "qwen2_moe", "modernbert")},
}  # fmt: skip
TASKS = [
    (hf.AutoModelForSequenceClassification, classified_text,
     "roberta albert electra deberta deberta-v2 mpnet modernbert xlnet longformer convbert roformer fnet"),
    (hf.AutoModelForMaskedLM, predicted_text, "xlm-roberta"),
    (hf.AutoModelForCausalLM, predicted_text,
     "qwen2 qwen3 qwen2_moe gemma gemma2 gemma3_text mistral gpt_neox gpt_neo gptj opt phi phi3 falcon olmo2 "
     "starcoder2 gpt_bigcode codegen mpt cohere gpt_oss mamba mamba2 rwkv qwen3_moe olmoe deepseek_v3"),
    (hf.AutoModelForSeq2SeqLM, translated_text, "bart mbart marian pegasus mt5 m2m_100 longt5"),
    (hf.AutoModelForImageClassification, images, "convnext convnextv2 swin swinv2 beit deit dinov2 resnet"),
    (hf.AutoModelForAudioClassification, sounds, "wav2vec2 hubert wavlm wav2vec2-conformer"),
    (hf.AutoModelForAudioClassification, spectra, "audio-spectrogram-transformer"),
    (hf.AutoModelForSemanticSegmentation, segmented_images, "segformer"),
    (hf.AutoModelForVideoClassification, videos, "videomae"),
]  # fmt: skip


def own_loss(model, **batch):
    if model.config.model_type == "fnet":
        del batch["attention_mask"]
    return model(**batch).loss


def from_transformers(kind, task, batch):
    return task.from_config(small(kind, **SETTINGS.get(kind, {}))), own_loss, batch


def two_towers(kind):
    towers = {f"{part}_config": small(f"{kind}_{part}_model").to_dict() for part in ("text", "vision")}
    return hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **towers)), own_loss, pairs


def detection_loss(model, pixel_values, labels):
    """The detector's own loss matches boxes in SciPy. Here the first query takes the one object."""
    found = model(pixel_values)
    return F.cross_entropy(found.logits[:, 0], labels) + (found.pred_boxes[:, 0] - 0.3).abs().mean()


def detector(kind):
    backbone = small("resnet", **STAGES | {"out_indices": [1, 2]})
    settings = SETTINGS.get(kind) or {
        "backbone_config": backbone,
        "num_queries": 3,
        "d_model": 32,
        "decoder_layers": 2,
    }
    model = hf.AutoModelForObjectDetection.from_config(small(kind, **settings))
    return model, detection_loss, partial(images, side=16 if kind in SETTINGS else 32)


def classifier_loss(model, pixel_values, labels):
    return F.cross_entropy(model(pixel_values), labels)


def from_timm(make):
    return make(num_classes=2), classifier_loss, partial(images, side=32)


def named(name, **settings):
    return partial(timm.create_model, name, **settings)


TIMM = {
    "densenet": partial(timm.models.DenseNet, growth_rate=4, block_config=(2, 2)),
    "swin": partial(
        timm.models.SwinTransformer, 32, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=2,
        drop_path_rate=0.0,
    ),
    "convnext": named("test_convnext"),
    "vit": named("test_vit", img_size=32),
    "nfnet": named("test_nfnet"),
    "byobnet": named("test_byobnet"),
    "mambaout": named("test_mambaout"),
    "mixer": partial(timm.models.MlpMixer, img_size=32, num_blocks=1, embed_dim=16),
    "eva": partial(timm.models.Eva, img_size=32, embed_dim=16, depth=1, num_heads=2, use_rot_pos_emb=True),
    "cait": partial(timm.models.Cait, img_size=32, embed_dim=16, depth=1, num_heads=2),
    "davit": partial(timm.models.DaVit, depths=(1, 1), embed_dims=(8, 16), num_heads=(1, 2), window_size=3),
    "focalnet": partial(timm.models.FocalNet, embed_dim=8, depths=(1, 1), drop_path_rate=0.0),
    "xcit": partial(timm.models.Xcit, img_size=32, embed_dim=16, depth=1, num_heads=2),
    "pvt": partial(
        timm.models.PyramidVisionTransformerV2, depths=(1, 1), embed_dims=(8, 16), num_heads=(1, 2),
        sr_ratios=(2, 1), mlp_ratios=(2, 2),
    ),
}  # fmt: skip

# Each gives a model, its loss function, and a function from the step's number to a batch.
MODELS = {
    **{k: partial(from_transformers, k, task, batch) for task, batch, kinds in TASKS for k in kinds.split()},
    **{kind: partial(two_towers, kind) for kind in ("clip", "siglip")},
    **{kind: partial(detector, kind) for kind in ("yolos", "detr", "deformable_detr")},
    **{f"timm/{name}": partial(from_timm, make) for name, make in TIMM.items()},
}


def train(name, device="cpu", apart=False):
    """Gives how many captures the three shapes took."""
    torch.manual_seed(0)
    model, loss, batch = MODELS[name]()
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
    # A small rate, since batch norm over few values soon magnifies any difference in rounding.
    has_batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in model.modules())
    optimizer = partial(torch.optim.SGD, lr=1e-3) if has_batch_norm else sgd
    twins = Twins(model.to(device).train(), loss, optimizer)
    compiled = anfora.torch.compile(loss) if apart else twins.step
    if apart:
        twins.step = partial(eager_step, twins.compiled, twins.optimizers[1], compiled)
    for step in range(3):
        twins.train(**tree_map_only(torch.Tensor, lambda x: x.to(device), batch(step)))
    return compiled.captures


def agrees(name, device, apart):
    start = time.process_time()
    signal.alarm(SECONDS)
    try:
        captures = train(name, device, apart)
        print(f"{name}: agrees, in {captures} captures and {time.process_time() - start:.1f} s", flush=True)
        return True
    except anfora.Error as error:
        print(f"{name}: refused: {error}", flush=True)
    except (Exception, KeyboardInterrupt):
        print(f"{name}: FAILS: {traceback.format_exc(limit=-3)}", flush=True)
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--apart", action="store_true", help="compile the loss alone, in an eager loop")
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    names = args.names or list(MODELS)
    failed = [name for name in names if not agrees(name, args.device, args.apart)]
    print(f"{len(names) - len(failed)} of {len(names)} agree. Not: {' '.join(failed) or 'none'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
