"""Training scripts on a GPU give what they did before the one line was added."""

import random

import cuda_halves
import cuda_modules
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import anfora.torch

pytestmark = [
    pytest.mark.needs("a GPU"),
    pytest.mark.filterwarnings("ignore::anfora.torch.PerformanceWarning"),
]


def compare(script, **tolerances):
    results = []
    for compile in (anfora.torch.compile, lambda target: target):
        hf.set_seed(0)
        results.append(script(compile))
    torch.testing.assert_close(*results, **tolerances)


def test_a_modules_saved_values_and_parameters_are_used_where_they_are():
    cuda_modules.check_passes_apart("cuda")


def test_a_modules_own_loss():
    cuda_modules.check_own_loss("cuda")


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}


@pytest.mark.parametrize(("bf16", "checkpointing"), [(False, False), (True, False), (True, True)])
def test_trainer_on_texts_of_many_lengths(bf16, checkpointing, tmp_path):
    def script(compile):
        config = hf.LlamaConfig(
            vocab_size=99, hidden_size=128, intermediate_size=200, num_hidden_layers=1, num_attention_heads=4,
            num_key_value_heads=2, use_cache=False,
        )  # fmt: skip
        texts = [{"input_ids": torch.arange(random.randint(20, 150)) % 7 + 1} for _ in range(48)]
        arguments = hf.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=5, optim="sgd",
            learning_rate=0.1, logging_steps=1, save_strategy="no", report_to=[], bf16=bf16,
            gradient_checkpointing=checkpointing,
        )  # fmt: skip
        trainer = hf.Trainer(compile(hf.LlamaForCausalLM(config)), arguments, padded, texts)
        trainer.train()
        return [
            [float(entry[key]) for key in ("loss", "grad_norm")] for entry in trainer.state.log_history[:-1]
        ]

    compare(script, rtol=2e-2 if bf16 else 2e-3, atol=0)


def test_a_loop_that_moves_its_batches_and_schedules_its_rate():
    def script(compile):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1), nn.Flatten()).to(
            "cuda"
        )
        optimizer, total = torch.optim.SGD(model.parameters(), 0.01, 0.9), torch.zeros((), device="cuda")
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

        @compile
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to("cuda", non_blocking=True)), y.to("cuda"))
            loss.backward()
            optimizer.step()
            scheduler.step()
            total.add_(loss.detach())
            return loss.item()

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            losses = [step(torch.randn(rows, 3, 9, 9), torch.randint(9, (rows,))) for rows in [6] * 7 + [5]]
        return losses, total, model.state_dict()

    compare(script, rtol=1e-3, atol=1e-4)


def test_a_triton_kernel_gets_real_and_current_tensors():
    import triton
    import triton.language as tl

    @triton.jit
    def add(x, to):
        at = tl.arange(0, 64)
        tl.store(to + at, tl.load(to + at) + tl.load(x + at))

    def script(compile):
        kept = torch.ones(64, device="cuda")

        @compile
        def step(x):
            add[(1,)](kept.mul_(2), y := x + 1)
            add[(1,)](x, kept)
            return y * kept

        return [step(torch.randn(64).to("cuda")) for _ in range(5)]

    compare(script)


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_models_large_enough_for_pipelines_and_skipping(name):
    cuda_halves.check(name, torch.bfloat16, "cuda", scale=8)
