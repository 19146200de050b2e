"""One rank under torchrun. It checks itself against eager PyTorch on the whole batch.

Its arguments may be `all`, `cuda`, `nccl`, and `emulated` for the GPU's programs on the CPU.
"""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anfora.torch

dist.init_process_group("nccl" if "nccl" in sys.argv else "gloo", timeout=timedelta(seconds=120))
RANK, RANKS = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count()) if "cuda" in sys.argv else torch.device("cpu")
if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
if "emulated" in sys.argv:
    anfora.torch._run.cache.native_device = lambda *_: anfora._native.TorchDevice.emulated_cuda()


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def batch(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randint(2000, (rows, 3), generator=generator), torch.randint(5, (rows,), generator=generator)
    return x.to(DEVICE), y.to(DEVICE)


def own(tensors):
    return [tensor[RANK::RANKS] for tensor in tensors]


def network(seed=0, activation=nn.Tanh, width=600):
    """Its gradients fill two buckets."""
    torch.manual_seed(seed)
    layers = (
        nn.Linear(3 * 32, 1800),
        activation(),
        nn.Linear(1800, width),
        nn.LayerNorm(width),
        nn.Linear(width, 5),
    )
    return nn.Sequential(nn.Embedding(2000, 32), nn.Flatten(), *layers).to(DEVICE)


def momentum(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=0.01)


def compiled(model, optimizer=None, loss=classify, group=dist.group.WORLD, **options):
    return anfora.torch.train_step(model, optimizer or momentum(model), loss, process_group=group, **options)


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(parts, tensor.detach())
    return parts


def assert_same_everywhere(model):
    for tensor in model.state_dict().values():
        assert all(torch.equal(part, tensor) for part in gathered(tensor))


def matches_one_process(clip, accumulate, shard=False):
    whole, model = network(0), network(RANK)
    optimizer, step = momentum(whole), compiled(model, max_grad_norm=clip, accumulate=accumulate, shard=shard)
    # The last batches are uneven, and leave some ranks nothing.
    for at, rows in enumerate([8, 8, 8, 7, 3, 1]):
        loss = classify(whole, *batch(rows, at))
        (loss / accumulate).backward()
        if (at + 1) % accumulate == 0:
            if clip:
                assert nn.utils.clip_grad_norm_(whole.parameters(), clip) > clip
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(step(*own(batch(rows, at))), loss.detach(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-5)
    assert_same_everywhere(model)


def buffers_are_the_first_ranks_and_masks_are_its_own():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.5)).to(DEVICE)
    alone, x = copy.deepcopy(model), torch.randn(4 * RANKS, 64).to(DEVICE)

    def loss(model, x):
        return (y := model(x)).square().mean(), y == 0

    step = compiled(model, loss=loss)
    masks = gathered(step(*own([x]))[1].int())
    assert len({mask.cpu().numpy().tobytes() for mask in masks}) == RANKS
    alone(x[::RANKS])
    torch.testing.assert_close(dict(model.named_buffers()), dict(alone.named_buffers()))
    # Now only the last rank has rows.
    x = x[: 3 * (RANK == RANKS - 1)]
    assert len(step(x)[1]) == len(x)
    assert model[0].num_batches_tracked == 2 and all(weight.isfinite().all() for weight in model.parameters())
    assert_same_everywhere(model)


def a_checkpoint_on_the_first_rank_alone_reaches_all():
    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)

    whole, model = network(), network(1)
    optimizers = adam(whole), adam(model)
    step = compiled(model, optimizers[1])
    for at in range(4):
        if at == 2 and RANK == 0:
            model.load_state_dict(whole.state_dict())
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        optimizers[0].zero_grad()
        classify(whole, *batch(8, at)).backward()
        optimizers[0].step()
        if at >= 2:
            step(*own(batch(8, at)))
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-4)


def shards_hold_a_part_each_and_save_the_whole():
    def adam(model):
        model[0].weight.requires_grad_(False)
        return torch.optim.AdamW(
            [*model.parameters(), nn.Parameter(torch.ones(3, device=DEVICE))], 0.01, eps=1e-3
        )

    whole, model = network(), network(RANK)
    optimizers = adam(whole), adam(model)
    step = compiled(model, optimizers[1], max_grad_norm=0.1, shard=True, strict=True)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for at in range(7):
        if at == 5:
            optimizers[0].state[whole[2].weight]["exp_avg"].neg_()
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
            whole[2].bias.data.fill_(1)
            model.load_state_dict(whole.state_dict())
        optimizers[0].zero_grad()
        classify(whole, *batch(8, at)).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        optimizers[0].step()
        x, y = own(batch(8, at))
        with pytest.raises(anfora.Error, match="label"):
            step(x, y + 5 * (RANK == 1))
        step(x, y)
        torch.testing.assert_close(step.grad_norm, norm, rtol=1e-4, atol=0)
        [schedule.step() for schedule in schedules]
    assert step._skipper.skips, step._skipper.reason
    held = [sum(state["exp_avg"].numel() for state in each.state.values()) for each in optimizers]
    assert held[1] == pytest.approx(held[0] / RANKS, rel=0.001)
    found, expected = (
        (each.state_dict() for each in pair) for pair in ([model, optimizers[1]], [whole, optimizers[0]])
    )
    torch.testing.assert_close(next(found), next(expected), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(next(found)["state"], next(expected)["state"], rtol=1e-3, atol=1e-6)
    assert_same_everywhere(model)
    with pytest.raises(anfora.Error, match="only one of them is taking a step"):
        step(x, y) if RANK else optimizers[1].state_dict()
    with pytest.raises(anfora.Error, match="serves only the step"):
        anfora.torch.train_step(model, optimizers[1], classify)(x, y)
    with pytest.raises(anfora.Error, match="and not Adafactor"):
        compiled(model, torch.optim.Adafactor(model.parameters()), shard=True)


def a_step_around_distributed_data_parallel_sums_its_gradients():
    whole, model = network(), nn.parallel.DistributedDataParallel(network())
    optimizers = momentum(whole), momentum(model)

    def step(model, optimizer, *data):
        optimizer.zero_grad()
        classify(model, *data).backward()
        optimizer.step()

    with pytest.warns(anfora.torch.PerformanceWarning, match="DistributedDataParallel"):
        around = anfora.torch.compile(step)
        for at in range(3):
            step(whole, optimizers[0], *batch(8, at))
            around(model, optimizers[1], *own(batch(8, at)))
    torch.testing.assert_close(model.module.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-5)


def a_refusal_fails_the_step_everywhere_and_changes_nothing():
    model, untroubled = network(), network()
    step, (x, y), last = compiled(model), own(batch(8)), RANKS - 1
    for bad, cause in [((x, y + 5), "label"), ((x[:, :2], y), "")]:
        with pytest.raises(Exception, match=cause if last == RANK else f"rank {last} cannot go on.*{cause}"):
            step(*(bad if last == RANK else (x, y)))
    step(x, y)
    compiled(untroubled)(x, y)
    torch.testing.assert_close(model.state_dict(), untroubled.state_dict(), rtol=1e-5, atol=1e-7)


def ranks_must_compile_the_same_step():
    odd = RANK == 1
    with pytest.raises(anfora.Error, match="ranks 0 and 1 disagree: the names or types"):
        compiled(network(width=600 + odd))
    frozen, slow = network(), network()
    frozen[0].requires_grad_(not odd)
    for step, cause in [
        (compiled(network(activation=nn.ReLU if odd else nn.Tanh)), "models or losses differ"),
        (compiled(frozen), "train other parameters"),
        (compiled(slow, momentum(slow, lr=0.01 if odd else 0.05)), "learning rates"),
    ]:
        with pytest.raises(anfora.Error, match=f"ranks 0 and 1 disagree: .*{cause}"):
            step(*own(batch(8)))


def a_silent_rank_is_given_up():
    group, model = dist.new_group(timeout=timedelta(seconds=60)), network()
    step = compiled(model, group=group)
    step(*own(batch(8)))
    before = copy.deepcopy(model.state_dict())
    group.set_timeout(timedelta(seconds=1))
    if RANK != 1:
        with pytest.raises(anfora.Error, match="lost touch with the others"):
            step(*own(batch(8)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    dist.barrier()


matches_one_process(clip=0.1, accumulate=2)
buffers_are_the_first_ranks_and_masks_are_its_own()
a_refusal_fails_the_step_everywhere_and_changes_nothing()
if "emulated" not in sys.argv and RANKS > 1:
    shards_hold_a_part_each_and_save_the_whole()
if "nccl" in sys.argv:
    matches_one_process(clip=0.1, accumulate=2, shard=True)
    a_checkpoint_on_the_first_rank_alone_reaches_all()
if "all" in sys.argv:
    matches_one_process(clip=0.1, accumulate=2, shard=True)
    matches_one_process(clip=None, accumulate=1)
    a_checkpoint_on_the_first_rank_alone_reaches_all()
    a_step_around_distributed_data_parallel_sums_its_gradients()
    ranks_must_compile_the_same_step()
    a_silent_rank_is_given_up()
print(f"rank {RANK} is done", flush=True)
dist.destroy_process_group()
