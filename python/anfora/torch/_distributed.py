"""Training on the ranks of a torch.distributed process group."""

import atexit
import functools
import io
import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from anfora._native import Error, TorchProcessGroup
from anfora._ranks import CollectiveKind
from anfora.torch import _private
from anfora.torch._record.recorder import Recorder, active
from anfora.torch._record.update import parameters_of, settings_of
from anfora.torch._shards import Shards, check_optimizer, common_words
from anfora.torch._skip.nested import Flattened, mapped, unflatten
from anfora.torch._tape.call import Call, Kind
from anfora.torch._tape.meta import DTYPES
from anfora.torch._tape.operators import Intrinsic
from anfora.torch._tape.rules import Refusal
from anfora.torch._tape.tape import Tape


@functools.cache
def _yield_at_exit() -> None:
    """Gloo's threads drop a collective's tensors after its wait has ended, and need the GIL for that. Once
    Python is finalizing, asking for it aborts the process. Nothing tells when they are through."""
    atexit.register(time.sleep, 0.1)


class _Group:
    """The `Collective` of a process group, whose own threads move the data within its own time limit.

    Everything travels from the weights' device, since NCCL takes nothing from the host.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self._group, self.device = group, torch.device("cpu")
        # Each collective's work, and what puts its result in place afterwards.
        self._away: deque[tuple[Any, Callable[[], Any]]] = deque()
        _yield_at_exit()

    def start(self, kind: CollectiveKind, vector: ArrayLike) -> None:
        self._start(kind, torch.from_numpy(np.asarray(vector)))

    def start_on_device(self, kind: CollectiveKind, dtype: str, address: int, length: int) -> None:
        bucket = torch.empty(0, dtype=DTYPES[dtype], device=self.device)
        self._start(kind, bucket.set_(_private.storage_at(address, self.device, length * bucket.itemsize)))

    def _start(self, kind: CollectiveKind, vector: Tensor) -> None:
        tensor, group = vector.to(self.device), self._group
        shares = list(tensor.chunk(self.ranks))
        # It does nothing if the two are one.
        finish: Callable[[], Any] = functools.partial(vector.copy_, tensor)
        if kind == "all-gather":
            work = group.allgather([shares], [shares[self.rank].clone()])
        elif kind == "reduce-scatter" and tensor.is_cpu:
            # Gloo's own takes five times as long.
            terms = torch.empty_like(tensor)
            work = group.alltoall_base(terms, tensor, [], [])
            finish = functools.partial(torch.sum, terms.view(self.ranks, -1), 0, out=shares[self.rank])
        elif kind == "reduce-scatter":
            work = group.reduce_scatter([shares[self.rank]], [shares])
        else:
            work = (group.allreduce if kind == "all-reduce" else group.broadcast)([tensor])
        self._away.append((work, finish))

    def wait(self) -> None:
        work, finish = self._away.popleft()
        work.wait()
        finish()


class _Proposal(NamedTuple):
    """`crates/python/src/torch/program.rs` describes the fields."""

    process_group: TorchProcessGroup
    share: int
    steps: int
    rows: int
    digests: tuple[int, int, int]
    hyper: list[float]


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _name(call: Call) -> str:
    return call.rule.operator.name if call.kind is Kind.OPERATOR else ""


class Ranks:
    def __init__(
        self, group: Any, module: nn.Module, optimizer: Optimizer, shard: bool, *settings: Any
    ) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise Error(f"`process_group` must be a group that this process is in, but is {group!r}")
        if shard:
            check_optimizer(optimizer)
        self._group, self._module, self._optimizer, self._settings = (
            group,
            module,
            optimizer,
            (shard, *settings),
        )
        self.is_sharded = shard
        # They are made at the first call, once the state that they are cut from is settled.
        self.shards: Shards | None = None
        self.rank = dist.get_rank(group)
        self._collective = _Group(group)
        self._process_group = TorchProcessGroup(self._collective)
        self._calls = 0
        # The rows of this call, and of the last that had any. BatchNorm needs two.
        self._rows, self._usual_rows = 0, 2
        # Whether the native step has taken over, and so reports any failure to the other ranks.
        self._has_proposed = False
        self._follow_first_rank()

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        own = set(map(id, self._module.parameters()))
        yield from self._module.named_parameters()
        yield from self._module.named_buffers()
        yield from (
            (f"parameter {at}", p) for at, p in enumerate(parameters_of(self._optimizer)) if id(p) not in own
        )

    def _follow_first_rank(self) -> None:
        """Takes rank 0's parameters, buffers and optimizer state."""
        weights = list(self._weights())
        for name, tensor in weights:
            self._collective.device = device = weights[0][1].device
            if tensor.device != device:
                why = f"a rank has one device, but `{name}` is on {tensor.device}, and others on {device}"
                self._process_group.refuse(why)
                raise Error(why)
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        self._process_group.meet(
            repr([sizes, *((name, x.device.type, x.dtype, x.shape, x.stride()) for name, x in weights)])
        )
        for name, tensor in weights:
            dense = self._receive(name, tensor.detach().contiguous())
            if not tensor.is_contiguous() and not torch.equal(tensor, dense):
                tensor.detach().copy_(dense)
        # Other ranks may have no optimizer state yet, so all of it is sent, with its settings.
        file = io.BytesIO()
        if self.rank == 0 and self._optimizer.state:
            torch.save(self._optimizer.state_dict(), file)
        size = int(self._receive("the optimizer's state", torch.tensor([file.tell()])))
        data = bytearray(file.getbuffer()) if self.rank == 0 else bytearray(size)
        if size:
            self._receive("the optimizer's state", torch.frombuffer(data, dtype=torch.uint8))
        if self.rank and size:
            self._optimizer.load_state_dict(torch.load(io.BytesIO(data), "cpu", weights_only=True))
        elif self.rank:
            self._optimizer.state.clear()

    def _receive(self, name: str, tensor: Tensor) -> Tensor:
        sent = tensor.to(self._collective.device)
        try:
            dist.broadcast(sent.view(-1).view(torch.uint8), group=self._group, group_src=0)
        except RuntimeError as cause:
            raise Error(f"rank {self.rank} did not get `{name}` from rank 0: {cause}") from cause
        return tensor if sent is tensor else tensor.copy_(sent)

    def step(self, take: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `take`, which calls `propose` unless it fails first. The other ranks hear of either."""
        if not (self._calls or self.shards):
            # A checkpoint may have been loaded since the step was made.
            self._follow_first_rank()
            self.shards = (
                Shards(self._group, self._process_group, self._optimizer) if self.is_sharded else None
            )
        self._has_proposed = False
        try:
            if self.shards:
                self.shards.check(self._optimizer)
            self._rows = next((len(x) for x in Flattened((args, kwargs)).tensors if x.ndim), 1)
            self._usual_rows = self._rows or self._usual_rows
            result = take(*mapped((args, kwargs), self._filled)) if not self._rows else take(args, kwargs)
        except Exception as why:
            if not self._has_proposed:
                self._process_group.refuse(f"{type(why).__name__}: {why}")
            raise
        self._calls += 1
        return result if self._rows else _with_loss(result, None, lambda x: torch.atleast_1d(x)[:0])

    def _filled(self, x: Tensor) -> Tensor:
        """Many models take no empty batch. Zeros count for no rows."""
        return x.new_zeros(self._usual_rows, *x.shape[1:]) if x.ndim and not len(x) else x

    def propose(self, share: int, tape: Tape, exchange: str) -> _Proposal:
        self._has_proposed = True
        optimizer = self._optimizer
        flags = [p.requires_grad for p in parameters_of(optimizer)]
        update, inputs, graph = (
            _digest((type(optimizer).__name__, flags, self._settings, common_words(exchange))),
            0,
            0,
        )
        if not self._calls:
            # Sizes may differ from rank to rank, and the graph with them. With shards, so does all that
            # follows the exchange.
            calls = list(itertools.takewhile(lambda call: not common_words(_name(call)), tape.calls))
            inputs = _digest([call.detail.meta.shape for call in calls if call.kind is Kind.BORROW])
            graph = _digest(list(filter(None, map(_name, calls))))
        hyper = [float(x) for x in settings_of(optimizer) if isinstance(x, int | float | Tensor)]
        return _Proposal(self._process_group, share, self._calls, self._rows, (update, inputs, graph), hyper)


def _with_loss(result: Any, loss: Tensor | None, change: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
    """Replaces a result's first tensor if a loss is given, and changes the others."""
    found = Flattened(result)
    first, *others = found.tensors
    return unflatten(found.outline, iter([first if loss is None else loss, *map(change, others)]))


def versions_of_buffers(module: nn.Module) -> dict[str, tuple[Tensor, int]]:
    assert active.recorder
    buffers: list[tuple[str, Tensor]] = active.recorder.relay(list, module.named_buffers())
    with _private.DisableTorchFunction():
        return {name: (x, x._version) for name, x in buffers}


def _written_buffers(
    recorder: Recorder, module: nn.Module, before: dict[str, tuple[Tensor, int]]
) -> list[Tensor]:
    def is_written(name: str, x: Tensor) -> bool:
        old, version = before.get(name, (None, 0))
        return x is not old or x._version != version or bool(recorder.pending.writers_of(x))

    return [x for name, x in module.named_buffers() if is_written(name, x)]


@functools.cache
def _sum(buffers: int, held: int, sends: bool) -> Intrinsic:
    def results(_: float, __: float, loss: Tensor, *rest: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for x in (loss, *rest[:buffers], *rest[buffers + held :])]

    operator = Intrinsic(f"intrinsic ranks {buffers} {held}{' send' * sends}", results)
    operator.is_collective = True
    return operator


def sum_over_ranks(
    module: nn.Module,
    optimizer: Optimizer,
    before: dict[str, tuple[Tensor, int]],
    result: Any,
    loss: Tensor,
    sends: bool,
) -> Any:
    """The backward pass of one micro-batch. Gives the result with the loss of all ranks' rows."""
    recorder, parameters = active.recorder, parameters_of(optimizer)
    assert recorder
    sums = {p: p.grad for p in parameters if p.grad is not None}
    for parameter in sums:
        parameter.grad = None
    loss.backward()
    trained = [*sums, *(p for p in parameters if p.grad is not None and p not in sums)]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
    with _private.DisableTorchFunction(), torch.no_grad():
        written = _written_buffers(recorder, module, before)
        operands = [1.0, 1.0, Flattened(result).tensors[0], *written, *sums.values(), *gradients]
        summed = recorder.operate(_sum(len(written), len(sums), sends), [operands], {})
        if type(summed) is Refusal:
            raise Error(f"ranks cannot sum {summed.what}")
        for buffer, value in zip(written, summed[1:], strict=False):
            buffer.copy_(value)
        for parameter, gradient in zip(trained, summed[1 + len(written) :], strict=True):
            recorder.set_grad(parameter, gradient)
    return _with_loss(result, summed[0])


def sum_over_shards(
    module: nn.Module, shards: Shards, before: dict[str, tuple[Tensor, int]], result: Any, loss: Tensor
) -> tuple[Any, Tensor]:
    """The same where each rank keeps its own part of the sums. It also gives their norm."""
    recorder = active.recorder
    assert recorder
    for parameter in shards.wholes:
        parameter.grad = None
    loss.backward()
    with _private.DisableTorchFunction(), torch.no_grad():
        written = _written_buffers(recorder, module, before)
        loss, *values, norm = shards.reduce_scatter(recorder, Flattened(result).tensors[0], written)
        for buffer, value in zip(written, values, strict=True):
            buffer.copy_(value)
    return _with_loss(result, loss), norm
