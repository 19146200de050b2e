"""Stock frameworks log, measure and save the same with `compile(model)` as without it."""

import copy
import inspect
import pickle
import random
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import accelerate
import datasets
import diffusers
import lightning
import peft
import pytest
import sentence_transformers as st
import tokenizers
import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf
import trl
from lightning.pytorch.plugins.environments import LightningEnvironment, MPIEnvironment
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torch_loops import batches, net, plain

import anfora.torch
from anfora.torch._run import progress

ROOT = Path(__file__).parents[2]
WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghijklmnopqrstu"]
SIZES = {
    "vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1,
    "num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1,
}  # fmt: skip
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def compiled_parts(model):
    return [x._compiled_call_impl for x in model.modules() if x._compiled_call_impl]


def compare(case, rtol=1e-3, atol=1e-5):
    """`case` takes the one line and a folder, and gives what must agree."""
    results, models = [], []

    def line(target):
        models.extend([target] * isinstance(target, nn.Module))
        return anfora.torch.compile(target)

    for compile in (line, lambda target: target):
        hf.set_seed(0)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("error", anfora.torch.PerformanceWarning)
            results.append(plain(case(compile, Path(folder))))
    torch.testing.assert_close(*results, rtol=rtol, atol=atol)
    parts = [part for model in models for part in compiled_parts(model)]
    assert any(part.captures for part in parts)
    assert any(part._skipper.skips for part in parts), [x._skipper.reason for x in parts]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: at for at, x in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def ids():
    return random.choices(range(3, len(WORDS)), k=random.randint(3, 12))


def texts(*columns, count=24):
    rows = [{name: "".join(f" {WORDS[at]}" for at in ids()) for name in columns} for _ in range(count)]
    return datasets.Dataset.from_list(rows)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def for_sentences(folder):
    for part in hf.BertModel(hf.BertConfig(**SIZES, **NO_DROPOUT)), tokenizer():
        part.save_pretrained(folder / "start")
    return st.SentenceTransformer(str(folder / "start"), device="cpu")


def small_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    return diffusers.UNet2DModel(8, 1, 1, block_out_channels=[8], norm_num_groups=2, **blocks)


def loader_of(count):
    return DataLoader(batches(count=count), batch_size=None)


def arguments(folder, kind=hf.TrainingArguments, **settings):
    """Plain SGD, as Adam would hide a gradient of the wrong size."""
    usual = {
        "per_device_train_batch_size": 3, "per_device_eval_batch_size": 4, "max_steps": 6, "optim": "sgd",
        "learning_rate": 0.1, "max_grad_norm": 0.5, "logging_steps": 1, "save_strategy": "no", "bf16": False,
        "use_cpu": True, "disable_tqdm": True, "report_to": [],
    }  # fmt: skip
    return kind(output_dir=str(folder), **usual | settings)


def outcome(trainer, folder):
    """All that it has logged but for times, and the weights that it saves."""
    trainer.save_model(str(folder / "end"))
    logs = [
        {key: float(value) for key, value in entry.items() if not key.endswith(("runtime", "per_second"))}
        for entry in trainer.state.log_history
    ]
    assert all(entry["grad_norm"] > 0 for entry in logs if "loss" in entry)
    return logs, [load_file(file) for file in sorted((folder / "end").glob("**/*.safetensors"))]


def test_trainer_classifies_evaluates_and_resumes():
    def case(compile, folder):
        rows = [{"input_ids": (x := ids()), "label": x[0] % 2} for _ in range(24)]
        model = compile(hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **NO_DROPOUT)))
        settings = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}

        def train(checkpoint):
            trainer = hf.Trainer(
                model,
                arguments(
                    folder, optim="adamw_torch_fused", learning_rate=1e-3, adam_epsilon=1e-4, **settings
                ),
                train_dataset=rows,
                eval_dataset=rows[:8],
                processing_class=tokenizer(),
                compute_metrics=lambda found: {"margin": found.predictions[:, 0].mean().item()},
            )
            trainer.train(checkpoint)
            return outcome(trainer, folder)

        return train(None), train(str(folder / "checkpoint-3"))

    compare(case)


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True}, {"activation_checkpointing": True}], ids=["f32", "bf16", "checkpointing"]
)
def test_trainer_accumulates_over_uneven_token_counts(settings):
    def case(compile, folder):
        trainer = hf.Trainer(
            compile(llama()),
            arguments(folder, gradient_accumulation_steps=3, **settings),
            hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
            [{"input_ids": ids()} for _ in range(30)],
        )
        trainer.train()
        assert trainer.model_accepts_loss_kwargs
        return outcome(trainer, folder)

    # A few roundings of `bf16`, which has eight bits.
    compare(case, **{"rtol": 2e-2, "atol": 1e-3} if "bf16" in settings else {})


def test_seq2seq_trainer_generates():
    def case(compile, folder):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(vocab_size=len(WORDS), dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        model = compile(hf.T5ForConditionalGeneration(config))
        rows = [{"input_ids": ids(), "labels": ids()} for _ in range(24)]
        generation = {"predict_with_generate": True, "generation_max_length": 24, "generation_num_beams": 2}
        trainer = hf.Seq2SeqTrainer(
            model,
            arguments(folder, hf.Seq2SeqTrainingArguments, **generation),
            hf.DataCollatorForSeq2Seq(tokenizer(), model),
            rows,
        )
        trainer.train()
        found = trainer.predict(rows[:8])
        return outcome(trainer, folder), torch.tensor(found.predictions), found.metrics["test_loss"]

    compare(case)


@pytest.mark.parametrize(
    ("kind", "config", "columns"),
    [
        (trl.SFTTrainer, trl.SFTConfig, ["prompt", "completion"]),
        (trl.DPOTrainer, trl.DPOConfig, ["prompt", "chosen", "rejected"]),
    ],
    ids=["sft", "dpo"],
)
def test_trl_with_peft(kind, config, columns):
    def case(compile, folder):
        trainer = kind(
            compile(llama()),
            args=arguments(folder, config, gradient_accumulation_steps=2, learning_rate=1.0),
            train_dataset=texts(*columns),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"),
        )
        trainer.train()
        return outcome(trainer, folder)

    compare(case)


def test_sentence_transformers():
    def case(compile, folder):
        model = compile(for_sentences(folder))
        trainer = st.SentenceTransformerTrainer(
            model,
            arguments(folder, st.SentenceTransformerTrainingArguments),
            texts("anchor", "positive"),
            loss=st.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
        )
        trainer.train()
        return outcome(trainer, folder), model.encode(["a b c", "d e"], convert_to_tensor=True)

    compare(case)


class Learner(lightning.LightningModule):
    """Like most, it calls its layers and has no `forward`."""

    def __init__(self, is_automatic):
        super().__init__()
        self.body, self.heads = net(6), nn.ModuleDict({"classes": net()})
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.automatic_optimization, self.seen = is_automatic, []

    def loss(self, x, y, name):
        logits = self.heads["classes"](self.body(x))
        self.accuracy(logits, y)
        self.log_dict({name: (loss := F.cross_entropy(logits, y)), f"{name} accuracy": self.accuracy})
        return loss

    def training_step(self, batch, _):
        loss = self.loss(*batch, "training")
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(self.optimizers(), 0.2, "norm")
            self.optimizers().step()
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def validation_step(self, batch, _):
        self.loss(*batch, "validation")

    def on_before_optimizer_step(self, _):
        self.seen.append(lightning.pytorch.utilities.grad_norm(self, 2))

    def on_train_batch_end(self, *_):
        self.seen.append(dict(self.trainer.callback_metrics))


@pytest.mark.parametrize("is_automatic", [True, False], ids=["automatic", "manual"])
def test_lightning(is_automatic):
    def case(compile, folder):
        class Optimized(Learner):
            def configure_optimizers(self):
                optimizer = compile(super().configure_optimizers())
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

        learner = compile(Optimized(is_automatic))
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2} if is_automatic else {}
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=7, default_root_dir=folder, plugins=[LightningEnvironment()],
            **quiet, **automatic,
        )  # fmt: skip
        trainer.fit(learner, loader_of(6), loader_of(2))
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        assert trainer.global_step == 7
        return learner.seen, saved["state_dict"], saved["optimizer_states"][0]["state"]

    compare(case)


def test_accelerate_trains_a_diffusers_unet():
    def case(compile, folder):
        unet, scheduler, seen = compile(small_unet()), diffusers.DDPMScheduler(50), []
        optimizer = compile(torch.optim.SGD(unet.parameters(), 0.05, momentum=0.5))
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        unet, optimizer, schedule, loader = accelerator.prepare(
            unet,
            optimizer,
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8),
            DataLoader(torch.randn(18, 1, 8, 8), batch_size=2),
        )
        for images in loader:
            with accelerator.accumulate(unet):
                noise, times = torch.randn_like(images), torch.randint(50, (len(images),))
                loss = F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)
                accelerator.backward(loss)
                seen += [loss, accelerator.clip_grad_norm_(unet.parameters(), 0.5)]
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / "state")
        accelerator.load_state(folder / "state")
        pipeline = diffusers.DDPMPipeline(accelerator.unwrap_model(unet), scheduler)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.save_pretrained(folder / "end")
        samples = torch.tensor(pipeline(2, num_inference_steps=5, output_type="np").images)
        return seen, samples, load_file(next((folder / "end").glob("unet/*.safetensors")))

    compare(case)


def parametrized():
    """Its class copies all of its attributes, and so does the metric's."""
    return nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))


@pytest.mark.parametrize("make", [llama, parametrized, lambda: Learner(True), torchmetrics.MeanMetric])
def test_a_compiled_module_looks_as_before(make):
    def looks(model):
        return type(model), list(model.state_dict()), inspect.signature(model.forward), repr(model)

    before = looks(model := make())
    assert looks(anfora.torch.compile(model)) == before
    copies = [copy.deepcopy(model), *([] if make is parametrized else [pickle.loads(pickle.dumps(model))])]
    for twin in copies:
        assert looks(twin) == before
        assert all(layer._compiled_call_impl is None for layer in twin.modules())


RECIPES = dict(
    re.findall(r"## (\S+)\n\n```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S)
)
# What each recipe takes for given.
GIVEN = {
    "Trainer": lambda _: {"model": llama(), "examples": [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 16},
    "TRL": lambda _: {"model": llama(), "texts": texts("text", count=8)},
    "sentence-transformers": lambda folder: {
        "model": for_sentences(folder),
        "pairs": texts("a", "b", count=8),
    },
    "Lightning": lambda _: {"model": Learner(True), "loader": loader_of(4)},
    "Accelerate": lambda _: {"model": net(), "loader": loader_of(4)},
    "diffusers": lambda _: {"model": small_unet(), "loader": [torch.randn(2, 1, 8, 8)]},
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Lightning would start MPI in this process, to see whether it is one of several.
    monkeypatch.setattr(MPIEnvironment, "detect", lambda: False)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    given = {"tokenizer": tokenizer(), **GIVEN[name](tmp_path)}
    model = given["model"]
    before = {p: p.clone() for p in model.parameters()}
    exec(RECIPES[name], given)
    assert any(part.captures for part in compiled_parts(model))
    # An adapter's second matrix starts as zeros.
    assert any(
        not torch.equal(p, before.get(p, 0 * p)) for key, p in model.named_parameters() if "lora_A" not in key
    )


def test_the_account_of_a_script(tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import sys, time, torch, anfora.torch

        class Square(torch.nn.Linear):
            pass

        def spectrum(x):
            time.sleep(0.1)
            return torch.linalg.svdvals(x)

        def main():
            model, measure = map(anfora.torch.compile, (Square(4, 4), spectrum))
            for _ in range(int(sys.argv[2])):
                measure(model(torch.ones(4, 4)))

        if __name__ == "__main__":
            main()
            sys.exit(3)
        """)
    )
    monkeypatch.setattr(sys, "argv", ["anfora.torch", str(tmp_path / "train.py"), "--steps", "5"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    with pytest.raises(SystemExit, match="3"), pytest.warns(anfora.torch.PerformanceWarning):
        runpy.run_module("anfora.torch", run_name="__main__")
    account = capsys.readouterr().err
    assert "Square: 5 calls, 1 compiled, 3 without Python" in account
    assert re.search(r"spectrum: 5 calls.*\n    in PyTorch: .*svd.*train.py:9", account)
    assert float(re.search(r"([\d.]+) s  Python in compiled calls", account)[1]) > 0
    assert re.search(r"compiling Square \.\.\.\n.*compiled Square in [\d.]+ s", caplog.text)


@pytest.mark.slow
def test_the_sst2_example(tmp_path):
    (sentences := tmp_path / "sentences.tsv").write_text("a fine film\t1\ndull , and far too long\t0\n" * 160)
    command = [sys.executable, ROOT / "examples/pytorch/trainer_sst2.py", sentences, sentences]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.search(r"anfora +100.0% +[\d.]+\neager +100.0%", printed)
