"""The compiled training step."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from anfora._native import Error
from anfora.torch._capture import Capture
from anfora.torch._distributed import Ranks
from anfora.torch._explain import Explanation, explanation
from anfora.torch._export import export
from anfora.torch._optimizers import algorithm_of
from anfora.torch._program import random_key
from anfora.torch._step import Limits, Step, Variant
from anfora.torch._update import Update
from anfora.torch._verify import verify

# How many arrangements of the optimizer each capture keeps programs for.
_MAX_UPDATES = 3


class _Training(Variant):
    def __init__(self, capture: Capture, kind: Hashable, inputs: list[Tensor], limits: Limits) -> None:
        super().__init__(capture, kind, inputs, limits)
        self.has_input_gradients = any(x.requires_grad for x in inputs)
        self.updates: list[Update] = []


class TrainStep(Step[_Training]):
    """What `train_step` returns."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[..., Any] | None,
        max_grad_norm: float | None,
        accumulate: int,
        memory_budget: int | None = None,
        disable: Iterable[str] = (),
        process_group: Any = None,
    ) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise Error("pass the module that `DistributedDataParallel` wraps, and its `process_group`")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise Error(f"`max_grad_norm` must be above 0, but is {max_grad_norm}")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise Error(f"`accumulate` must be a whole number from 1, but is {accumulate}")
        super().__init__(module, _objective(loss_fn), memory_budget, disable)
        self._loss_fn = loss_fn
        self._optimizer, self._algorithm = optimizer, algorithm_of(optimizer)
        self._max_grad_norm, self._micro_batches = max_grad_norm, accumulate
        self._gradient_sums: dict[Tensor, Tensor] = {}
        # How many micro-batches have been added up, and the program that ran the last of them.
        self._pending = 0
        self._last: Update | None = None
        self._ranks = None if process_group is None else Ranks(process_group, module, optimizer)
        if self._ranks:
            self._ranks.follow_first_rank()

    def _compile(self, capture: Capture, kind: Hashable, inputs: list[Tensor]) -> _Training:
        variant = _Training(capture, kind, inputs, self._limits)
        self._update_for(variant).update.plan(tuple(x.shape for x in inputs) + variant.copied_shapes)
        return variant

    def _update_for(self, variant: _Training) -> Update:
        for update in variant.updates:
            if update.refresh():
                return update
        clips, rank = self._max_grad_norm is not None, self._ranks.rank if self._ranks else None
        update = Update(
            variant, self._optimizer, self._algorithm, clips, self._micro_batches, self._gradient_sums, rank
        )
        variant.updates = [update, *variant.updates][:_MAX_UPDATES]
        return update

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return self._ranks.step(self._take, args, kwargs) if self._ranks else self._take(args, kwargs)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variant, inputs, shapes = self._find(args, kwargs)
        if variant.has_input_gradients:
            self._check_inputs(inputs)
        capture, update = variant.capture, self._update_for(variant)
        if self._pending and update is not self._last:
            self._check_same_parameters(update)
        is_last = self._pending + 1 == self._micro_batches
        key = random_key() if capture.takes_key else None
        hyper = update.hyper(), self._max_grad_norm or 0.0
        propose = functools.partial(self._ranks.propose, variant) if self._ranks else None
        outputs = variant.run(
            update.update if is_last else update.accumulate, inputs, shapes, key, hyper, propose
        )
        if is_last:
            self._pending = 0
            update.finish()
        else:
            self._pending, self._last = self._pending + 1, update
            increment_version(capture.written_weights)
        return variant.results(inputs, outputs)

    def _check_inputs(self, inputs: list[Tensor]) -> None:
        trained = {id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]}
        for at, tensor in enumerate(inputs):
            if tensor.grad_fn is not None:
                raise Error(f"input tensor {at} needs a gradient, which the step cannot pass on: detach it")
            if tensor.requires_grad and id(tensor) in trained:
                raise Error(f"input tensor {at} is a parameter of the optimizer: take it from the module")

    def _check_same_parameters(self, update: Update) -> None:
        if self._last and set(map(id, self._last.trained)) != set(map(id, update.trained)):
            raise Error("the micro-batches of one update must give gradients to the same parameters")

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The optimised graph and the kernels of the update that this call would make."""
        with self._lock:
            variant, inputs, _ = self._find(args, kwargs)
            update = self._update_for(variant)
            training = *update.recipe, (update.hyper(), self._max_grad_norm or 0.0)
            return explanation(variant, update.update, inputs, training)

    def peak_memory(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes that this call would need for its temporaries. The step is compiled, and not taken."""
        with self._lock:
            variant, _, shapes = self._find(args, kwargs)
            update, shapes = self._update_for(variant), shapes + variant.copied_shapes
            return max(program.native.peak_memory(shapes) for program in (update.update, update.accumulate))

    def export(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes the step, the weights and the optimizer's state to an .anfora file.

        It is the step for these arguments, or without any for those of the last call.
        """
        with self._lock:
            if self._ranks and self._pending:
                raise Error(
                    "between the micro-batches of an update, each rank holds only a part of the gradient"
                )
            export(self, path, args, kwargs)

    def verify(self, /, *args: Any, **kwargs: Any) -> float:
        """Makes one update on this batch, compiled and in eager PyTorch, and then undoes both.

        Raises `anfora.Error` if they differ by more than rounding explains. Otherwise gives the largest
        relative difference among the loss and the changes to the weights.
        """
        if self._ranks:
            raise Error("a step among several ranks cannot be verified: make one without `process_group`")
        with self._lock:
            variant, inputs, _ = self._find(args, kwargs)
        capture = variant.capture
        if capture.takes_key:
            raise Error(
                "a step that draws random numbers cannot be compared with PyTorch: call `eval()` first"
            )
        if self._pending:
            raise Error("a step cannot be verified between the micro-batches of an update")

        def compiled() -> Any:
            return [self(*args, **kwargs) for _ in range(self._micro_batches)][0]  # noqa: RUF015

        def eager() -> Any:
            results = [self._function(self._module, *args, **kwargs) for _ in range(self._micro_batches)]
            parameters = [
                p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad
            ]
            mean = torch.stack([loss_in(result) for result in results]).mean()
            for parameter, gradient in zip(
                parameters, torch.autograd.grad(mean, parameters, allow_unused=True), strict=True
            ):
                parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            if self._max_grad_norm is not None:
                nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
            self._optimizer.step()
            return results[0]

        runs = (lambda: loss_in(compiled())), (lambda: loss_in(eager()))
        return verify(self._module, self._optimizer, capture, inputs, *runs)


def loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def _objective(loss_fn: Callable[..., Any] | None) -> Callable[..., Any]:
    def objective(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            result = module(*args, **kwargs) if loss_fn is None else loss_fn(module, *args, **kwargs)
        if not isinstance(result, Tensor) and hasattr(result, "loss"):
            result = result.loss
        loss = loss_in(result)
        if not isinstance(loss, Tensor):
            raise Error(f"the loss must be a tensor, but is a {type(loss).__name__}")
        if not loss.is_floating_point() or loss.numel() != 1:
            raise Error(f"the loss must be a single float, but is {loss.dtype} of shape {tuple(loss.shape)}")
        return result

    return objective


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
) -> TrainStep:
    """Compiles zero_grad, forward, backward and `optimizer.step()` into one call.

    `step(*args, **kwargs)` gives what `loss_fn(module, *args, **kwargs)` does: the loss, or a tuple that
    starts with it. Without `loss_fn`, the module's result or its `.loss` is the loss. The step updates
    the module's own parameters and buffers and the optimizer's own state.

    `max_grad_norm` clips as `clip_grad_norm_` does. With `accumulate=n`, every nth call makes an update,
    with the mean gradient. Values are computed again as needed to keep the temporaries within
    `memory_budget` bytes. `disable` names optimisations to go without.

    The ranks of a `process_group` from torch.distributed start from rank 0's weights, and take each step
    together, each on its own rows. The loss is then that of all the rows.
    """
    return TrainStep(
        module, optimizer, loss_fn, max_grad_norm, accumulate, memory_budget, disable, process_group
    )
