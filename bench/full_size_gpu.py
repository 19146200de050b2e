"""The `full_size` suite at the sizes that fill a large GPU.

    python race_gpu.py --suite full_size

Weights are random. Needs transformers, peft, torchvision and timm.
"""

import torch
from full_size import next_token, pictures
from torch import Tensor, nn
from workloads import Batch, Workload, adamw, classify, draw


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    batches = draw(lambda: (torch.randint(50257, (16, 1024)),))
    return Workload(model, adamw(model, 5e-5), next_token, batches, max_grad_norm=1.0, random=True)


def bert() -> Workload:
    """BERT-base's pre-training on whole sequences: 15% of the tokens are masked and predicted."""
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig())

    def batch() -> Batch:
        ids, is_masked = torch.randint(1, 30522, (32, 512)), torch.rand(32, 512) < 0.15
        return ids.masked_fill(is_masked, 103), ids.masked_fill(~is_masked, -100)

    def loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
        return model(input_ids=ids, labels=labels).loss

    return Workload(model, adamw(model, 5e-5), loss, draw(batch), max_grad_norm=1.0, random=True)


def llama() -> Workload:
    """peft's LoRA on every linear layer of Llama 3.2 1B, whose frozen weights are bf16."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    adapters = LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05)
    model = get_peft_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), adapters)
    batches = draw(lambda: (torch.randint(128256, (4, 1024)),))
    return Workload(model, adamw(model, 2e-4), next_token, batches, max_grad_norm=1.0, random=True)


def resnet50() -> Workload:
    from torchvision.models import resnet50

    model = resnet50(zero_init_residual=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    return Workload(model, optimizer, classify, pictures(128, 224), images=True)


def vit() -> Workload:
    import timm

    model = timm.create_model("vit_base_patch16_224", drop_path_rate=0.1)
    return Workload(model, adamw(model, 1e-4), classify, pictures(128, 224), max_grad_norm=1.0, random=True)


WORKLOADS = {make.__name__: make for make in (gpt2, bert, llama, resnet50, vit)}
