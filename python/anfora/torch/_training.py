"""`train_step` and `eval_step`: the usual loop bodies, written once and compiled like any other function."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from anfora._native import Error
from anfora.torch._compiled import Compiled
from anfora.torch._distributed import Ranks, sum_over_ranks, sum_over_shards, versions_of_buffers
from anfora.torch._export import Batches, export
from anfora.torch._record.recorder import active
from anfora.torch._record.update import parameters_of
from anfora.torch._shards import Shards
from anfora.torch._skip.invocation import Invocation
from anfora.torch._skip.nested import mapped
from anfora.torch._verify import verify

_VERIFIED_UPDATES = 3


def _check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise Error(f"expected a torch.nn.Module, but got a {type(module).__name__}")


def _loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def _objective(module: nn.Module, loss_fn: Callable[..., Any] | None) -> Callable[..., Any]:
    def objective(*args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            result = module(*args, **kwargs) if loss_fn is None else loss_fn(module, *args, **kwargs)
        if not isinstance(result, Tensor) and hasattr(result, "loss"):
            result = result.loss
        loss = _loss_in(result)
        if not isinstance(loss, Tensor):
            raise Error(f"the loss must be a tensor, but is a {type(loss).__name__}")
        if not loss.is_floating_point() or loss.numel() != 1:
            raise Error(f"the loss must be a single float, but is {loss.dtype} of shape {tuple(loss.shape)}")
        if not loss.requires_grad:
            raise Error("the loss depends on no parameter that requires a gradient")
        return result

    return objective


def _body(
    module: nn.Module, optimizer: Optimizer, objective: Callable[..., Any], max_grad_norm: float | None,
    micro_batches: int, has_ranks: bool, shards: list[Shards],
) -> Callable[..., Any]:  # fmt: skip
    """`shards` gets its one item, if any, before the first call."""

    def body(is_first: bool, is_last: bool, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor | None]:
        if is_first:
            optimizer.zero_grad()
        buffers = versions_of_buffers(module) if has_ranks else {}
        result = objective(*args, **kwargs)
        with torch.enable_grad():
            loss = _loss_in(result) / micro_batches if micro_batches > 1 else _loss_in(result)
        result, norm = mapped(result, Tensor.detach), None
        if shards:
            result, norm = sum_over_shards(module, shards[0], buffers, result, loss)
        elif has_ranks:
            result = sum_over_ranks(module, optimizer, buffers, result, loss, is_last)
        else:
            loss.backward()
        if is_last:
            if max_grad_norm is not None and norm is not None:
                nn.utils.clip_grads_with_norm_(parameters_of(optimizer), max_grad_norm, norm)
            elif max_grad_norm is not None:
                norm = nn.utils.clip_grad_norm_(parameters_of(optimizer), max_grad_norm)
            if shards:
                shards[0].refresh()
            optimizer.step()
            optimizer.zero_grad()
        return result, norm if is_last and max_grad_norm is not None else None

    return body


class TrainStep(Compiled):
    """What `train_step` returns."""

    _is_atomic = _describes_all = True

    def __init__(
        self, module: nn.Module, optimizer: Optimizer, loss_fn: Callable[..., Any] | None,
        max_grad_norm: float | None, accumulate: int, memory_budget: int | None = None,
        disable: Iterable[str] = (), process_group: Any = None, strict: bool = False, shard: bool = False,
    ) -> None:  # fmt: skip
        _check_module(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise Error("pass the module that `DistributedDataParallel` wraps, and its `process_group`")
        if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups")):
            raise Error(f"expected an optimizer, but got a {type(optimizer).__name__}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise Error(f"`max_grad_norm` must be above 0, but is {max_grad_norm}")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise Error(f"`accumulate` must be a whole number from 1, but is {accumulate}")
        self._module, self._optimizer, self._loss_fn = module, optimizer, loss_fn
        self._objective, self._max_grad_norm, self._micro_batches = (
            _objective(module, loss_fn),
            max_grad_norm,
            accumulate,
        )
        self._shards: list[Shards] = []
        has_ranks = process_group is not None or shard
        body = _body(module, optimizer, self._objective, max_grad_norm, accumulate, has_ranks, self._shards)
        super().__init__(body, module, strict, memory_budget, disable)
        # The norm of the gradients before the last update clipped them.
        self.grad_norm: Tensor | None = None
        # How many micro-batches of the present update have been taken.
        self._pending = 0
        self._batches = Batches(module)
        if has_ranks:
            self._cache.ranks = Ranks(process_group, module, optimizer, shard, max_grad_norm, accumulate)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._cache.ranks:
            raise Error("a step among several ranks cannot be part of another compiled or traced call")
        if recorder := active.recorder:
            recorder.is_whole = False
        return self._take(Compiled._inline, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._rehearsal and not self._rehearsal.finishes:
            if self._cache.ranks and self._cache.ranks.is_sharded and not self._shards:
                raise Error("with `shard=True`, a step can be explained only once it has been taken")
            return super()._call((self._pending == 0, True, *args), kwargs)
        if ranks := self._cache.ranks:
            return ranks.step(functools.partial(self._take, Compiled._call), args, kwargs)
        return self._take(Compiled._call, args, kwargs)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = Invocation(args, kwargs)
        self._batches.note(call, skipped=2)
        return call

    def _take(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_last = self._pending + 1 == self._micro_batches
        if not self._shards and self._cache.ranks and self._cache.ranks.shards:
            self._shards.append(self._cache.ranks.shards)
        result, norm = call(self, (self._pending == 0, is_last, *args), kwargs)
        if self._shards and is_last:
            self._shards[0].all_gather()
        self._pending, self.grad_norm = (0, norm) if is_last else (self._pending + 1, self.grad_norm)
        return result

    def export(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes the step, the weights and the optimizer's state to an .anfora file.

        It is the step for these arguments, or without any for those of the last call.
        """
        with self._lock:
            if self._shards:
                raise Error(
                    "a step with `shard=True` cannot be exported: load its checkpoint into one without"
                )
            if self._cache.ranks and self._pending:
                raise Error(
                    "between the micro-batches of an update, each rank holds only a part of the gradient"
                )
            self._skipper.end_repeat()
            export(self, path, args, kwargs)

    def verify(self, /, *args: Any, **kwargs: Any) -> float:
        """Makes three updates on this batch, compiled and in eager PyTorch, and then undoes them all.

        Both get the same masks. Raises `anfora.Error` if they differ by more than rounding explains.
        Otherwise gives the largest relative difference among the losses and the changes to the tensors.
        """
        if self._cache.ranks:
            raise Error("a step among several ranks cannot be verified: make one without `process_group`")
        if self._pending:
            raise Error("a step cannot be verified between the micro-batches of an update")

        def state() -> dict[str, Tensor]:
            own = {
                id(x): (name, x)
                for name, x in [*self._module.named_buffers(), *self._module.named_parameters()]
            }
            others = [
                (f"parameter {at}", p)
                for at, p in enumerate(parameters_of(self._optimizer))
                if id(p) not in own
            ]
            return {
                name: x
                for name, x in [*own.values(), *others]
                if x.requires_grad or not isinstance(x, nn.Parameter)
            }

        def train() -> list[Tensor]:
            return [
                _loss_in(self._call(args, kwargs)) for _ in range(_VERIFIED_UPDATES * self._micro_batches)
            ]

        with self._lock:
            norm = self.grad_norm
            try:
                return verify(state, train, self._rehearsing)
            finally:
                self._pending, self.grad_norm = 0, norm


def train_step(
    module: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[..., Any] | None = None,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    memory_budget: int | None = None,
    disable: Iterable[str] = (),
    process_group: Any = None,
    shard: bool = False,
    strict: bool = False,
) -> TrainStep:
    """Compiles zero_grad, forward, backward and `optimizer.step()` into one call.

    `step(*args, **kwargs)` gives what `loss_fn(module, *args, **kwargs)` does: the loss, or a tuple that
    starts with it. Without `loss_fn`, the module's result or its `.loss` is the loss.

    `max_grad_norm` clips as `clip_grad_norm_` does, and `step.grad_norm` is then its result. With
    `accumulate=n`, every nth call makes an update, with the mean gradient. Values are computed again as
    needed to keep the temporaries within `memory_budget` bytes. `disable` names optimisations to go
    without. With `strict`, it is an error for any part to run in PyTorch.

    The ranks of a `process_group` from torch.distributed start from rank 0's weights, and take each step
    together, each on its own rows. The loss is then that of all the rows. With `shard`, each keeps only
    its own part of the optimizer's state, and so all must call `optimizer.state_dict()` together.
    """
    return TrainStep(
        module,
        optimizer,
        loss_fn,
        max_grad_norm,
        accumulate,
        memory_budget,
        disable,
        process_group,
        strict,
        shard,
    )


class EvalStep(Compiled):
    """What `eval_step` returns."""

    _is_atomic = True


def eval_step(
    module: nn.Module,
    fn: Callable[..., Any] | None = None,
    *,
    disable: Iterable[str] = (),
    strict: bool = False,
) -> EvalStep:
    """Compiles `fn(module, *args, **kwargs)`, or else `module(*args, **kwargs)`, under `torch.no_grad()`.

    It follows the module's `train()` or `eval()` mode. The options are those of `train_step`.
    """
    _check_module(module)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return module(*args, **kwargs) if fn is None else fn(module, *args, **kwargs)

    return EvalStep(evaluate, module, strict, disable=disable)
