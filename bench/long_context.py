"""LoRA on SmolLM2-135M at 2,048 tokens, where activations and logits decide the memory.

python race.py --suite long_context --engines anfora,anfora-module --rounds 1
"""

import full_size
import torch
from workloads import Workload, draw


def kept() -> Workload:
    workload = full_size.smollm()
    workload.batches[:] = draw(lambda: (torch.randint(49152, (1, 2048)),))
    return workload


def checkpoint() -> Workload:
    workload = kept()
    workload.model.activation_checkpointing_enable()
    return workload


WORKLOADS = {make.__name__: make for make in (kept, checkpoint)}
