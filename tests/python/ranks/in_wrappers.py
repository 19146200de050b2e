"""A compiled module inside DistributedDataParallel and FSDP2, against the same without the one line."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import anfora.torch
from anfora.torch._distributed import _yield_at_exit
from anfora.torch._run.program import Program

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, is_checkpointed=False, has_spare=False):
        super().__init__()
        self.words, self.blocks = nn.Embedding(20, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.is_checkpointed, self.spare = is_checkpointed, nn.Linear(2, 2) if has_spare else None

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        logits = F.linear(x, self.words.weight) / WIDTH
        return {"loss": F.cross_entropy(logits.flatten(0, 1), ids.flatten()), "logits": logits}


def replicated(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.015, find_unused_parameters=model.spare is not None)


def sharded(model):
    for part in [*model.blocks, model]:
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def train(model):
    """Each rank has its own lengths, and sends gradients at every other batch."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5), []
    torch.manual_seed(dist.get_rank())
    for at in range(8):
        is_last = at % 2 == 1
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(is_last)
        with model.no_sync() if hasattr(model, "no_sync") and not is_last else contextlib.nullcontext():
            seen.append(loss := model(torch.randint(20, (2, 3 + at % 3 + dist.get_rank())))["loss"])
            (loss / 2).backward()
        if is_last:
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in [*seen, *model.parameters()]]


def compare(wrap, is_wrapped_first=False, **settings):
    torch.manual_seed(0)
    eager = Model(**settings)
    own = copy.deepcopy(eager)
    model = anfora.torch.compile(wrap(own)) if is_wrapped_first else wrap(anfora.torch.compile(own))
    torch.testing.assert_close(train(model), train(wrap(eager)), rtol=1e-4, atol=1e-5)
    compiled = [x._compiled_call_impl for x in own.modules() if x._compiled_call_impl]
    skippers = [(x._forward or x)._skipper for x in compiled]
    assert any(x.skips >= 4 for x in skippers), [(x.skips, x.reason) for x in skippers]
    return model


def check_overlap(model):
    """Some bucket is on its way before the last program of the backward pass starts."""
    events, run = [], Program.run

    def send(_, bucket):
        events.append("send")
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, send)
    loss = model(torch.randint(20, (2, 4)))["loss"]
    Program.run = lambda *args: events.append("run") or run(*args)
    loss.backward()
    Program.run = run
    assert "run" in events[events.index("send") :], events


if __name__ == "__main__":
    warnings.simplefilter("error", anfora.torch.PerformanceWarning)
    dist.init_process_group("gloo")
    # PyTorch's own collectives, which come last here, can abort an exit as ours could.
    _yield_at_exit()
    check_overlap(compare(replicated))
    compare(replicated, is_wrapped_first=True, has_spare=True)
    compare(replicated, is_checkpointed=True)
    compare(sharded)
    compare(sharded, is_wrapped_first=True, is_checkpointed=True)
    print(f"rank {dist.get_rank()} is done", flush=True)
    dist.destroy_process_group()
