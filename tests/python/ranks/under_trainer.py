"""Trainer among several processes logs and learns the same with the one line as without it."""

import random
import tempfile

import torch
import transformers as hf

import anfora.torch


def train(compile):
    hf.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = compile(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, **sizes)))
    rows = [random.choices(range(20), k=random.randint(3, 9)) for _ in range(24)]
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder, per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=1,
            optim="sgd", learning_rate=0.1, logging_steps=1, save_strategy="no", use_cpu=True,
            ddp_backend="gloo", ddp_bucket_cap_mb=0.02, disable_tqdm=True,
        )  # fmt: skip
        trainer = hf.Trainer(model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
        trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    logs = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    return logs, model.state_dict()


if __name__ == "__main__":
    torch.testing.assert_close(train(anfora.torch.compile), train(lambda model: model), rtol=1e-3, atol=1e-5)
    print(f"rank {torch.distributed.get_rank()} is done", flush=True)
    torch.distributed.destroy_process_group()
