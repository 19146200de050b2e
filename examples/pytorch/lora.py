"""Fine-tunes a pretrained language model on a text, with PEFT's LoRA adapters.

    python examples/pytorch/lora.py shakespeare.txt

Needs `transformers` and `peft`, and downloads the model from Hugging Face.
"""

import torch
from peft import LoraConfig, get_peft_model
from side_by_side import compare, options
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, CONTEXT, HELD_OUT_BATCHES = 2, 64, 8


def next_token_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def main() -> None:
    parser = options(__doc__, steps=100)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(args.model)(args.text.read(), return_tensors="pt", verbose=False)
    passages = ids.input_ids[0].to(args.device).unfold(0, CONTEXT, CONTEXT)
    held_out, training = passages.tensor_split([HELD_OUT_BATCHES * BATCH])
    if not len(training):
        parser.error(f"the text must have over {(HELD_OUT_BATCHES * BATCH + 1) * CONTEXT} tokens")
    batches = [[training[torch.randint(len(training), (BATCH,))]] for _ in range(args.steps)]

    def optimize(model: nn.Module) -> tuple[torch.optim.Optimizer, CosineAnnealingLR]:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3, fused=True)
        return optimizer, CosineAnnealingLR(optimizer, args.steps)

    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, adapters).to(args.device)
    compare(args, model, optimize, next_token_loss, batches, [[part] for part in held_out.split(BATCH)])


if __name__ == "__main__":
    main()
