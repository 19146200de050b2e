"""Writes a training step to a file that needs neither PyTorch nor Python."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from anfora import _native
from anfora._arrays import Incoming
from anfora._native import Error
from anfora.torch import _private
from anfora.torch._export.capture import Axes, Capture, Refused
from anfora.torch._export.guards import size_guards
from anfora.torch._record.algorithms import Algorithm, algorithm_of
from anfora.torch._skip.invocation import Invocation
from anfora.torch._skip.nested import Flattened, unflatten
from anfora.torch._tape.meta import DTYPES, STORED_AS, Meta

if TYPE_CHECKING:
    from anfora.torch._training import TrainStep

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_SHAPES = 4096


class Graph(NamedTuple):
    """A capture. Numbers are positions in `Export.weights`."""

    model: _native.TorchModel
    # Each with its axes in the order of its memory.
    weights: list[tuple[int, list[int]]]
    copied: list[int]
    # Each in words, and as a size that must not be negative.
    guards: list[tuple[str, str]]


class Export(NamedTuple):
    training: Graph
    inference: Graph | None
    input_names: list[str]
    # Each one's name, its value, and whether it is trainable.
    weights: list[tuple[str, Incoming, bool]]
    random_key: int
    optimizers: list[tuple[str, list[tuple[str, float]]]]
    # Weights, the position of their optimizer, and how many updates they have had.
    parts: list[tuple[list[int], int, int]]
    state: list[tuple[str, Incoming]]
    accumulate: int
    pending: int


class Batches:
    """What is kept of a step's latest kind of call: no tensor, but the shapes that they have had."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.was_training = module, module.training
        self._outline: Any = None
        self._types: list[tuple[torch.dtype, torch.device, int]] = []
        self.shapes: set[tuple[torch.Size, ...]] = set()
        self._latest: Any = None

    def note(self, call: Invocation, skipped: int = 0) -> None:
        """The first `skipped` arguments are not the user's."""
        self.was_training = self._module.training
        if call.kind is not None and self._latest == (call.kind, call.layouts):
            return
        self._latest = call.kind, call.layouts
        outline = Flattened((call.args[skipped:], call.kwargs)).outline
        types = [(x.dtype, x.device, x.ndim) for x in call.tensors]
        if (outline, types) != (self._outline, self._types) or len(self.shapes) == _MAX_SHAPES:
            self._outline, self._types, self.shapes = outline, types, set()
        self.shapes.add(tuple(x.shape for x in call.tensors if not x.is_nested))

    def largest(self) -> Invocation:
        shapes = max(self.shapes, key=lambda shapes: sum(shape.numel() for shape in shapes))
        pairs = zip(shapes, self._types, strict=True)
        blanks = (torch.zeros(shape, dtype=dtype, device=device) for shape, (dtype, device, _) in pairs)
        return Invocation(*unflatten(self._outline, blanks))


def export(step: "TrainStep", path: str | os.PathLike[str], args: Any, kwargs: dict[str, Any]) -> None:
    if not os.fspath(path).lower().endswith(".anfora"):
        raise Error(f"{os.fspath(path)}: the name must end in .anfora")
    batches, module = step._batches, step._module
    if args or kwargs:
        batches.note(Invocation(args, kwargs))
    elif not batches.shapes:
        raise Error("the step has not been called yet: pass an example batch after the path")
    # A module that has only been switched to `eval()` since the last call still exports that call.
    with (
        _mode(module, training=True)
        if batches.was_training and not module.training
        else contextlib.nullcontext()
    ):
        call, algorithm = batches.largest(), _algorithm(step._optimizer)
        has_modes = any(layer.training for layer in module.modules())
        # From the most general file to the one that is just what the step has run.
        attempts = list(
            product([True, False] if has_modes else [False], [*_choices_of_axes(call, batches), None])
        )
        for evaluates, axes in attempts:
            try:
                described = _describe(step, algorithm, call, axes, evaluates)
                break
            except Exception as why:
                if (evaluates, axes) == attempts[-1] or isinstance(why, Refused):
                    raise
    _native.export_step(path, described)
    if axes is None:
        shapes = [tuple(x.shape) for x in call.tensors]
        warnings.warn(f"the exported step takes only inputs of the shapes {shapes}", stacklevel=3)
    if has_modes and not evaluates:
        warnings.warn(
            "the step is another after `eval()`, so the file evaluates in training mode", stacklevel=3
        )


def _algorithm(optimizer: Optimizer) -> Algorithm:
    if not (algorithm := algorithm_of(optimizer)):
        name = type(optimizer).__name__
        raise Error(
            f"the optimizer {name} cannot be exported: use SGD, Adam, AdamW, RMSprop, Adagrad or FTRL"
        )
    own = vars(optimizer).get("step")
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    is_wrapped = own is not None and inspect.unwrap(own) is not inspect.unwrap(type(optimizer).step)
    is_wrapped |= own is not None and not own.__code__.co_filename.endswith("lr_scheduler.py")
    if is_wrapped or any([*hooks, _private.global_optimizer_pre_hooks, _private.global_optimizer_post_hooks]):
        raise Error("an optimizer whose `step` is wrapped or has hooks cannot be exported")
    return algorithm


@contextlib.contextmanager
def _mode(root: nn.Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in root.modules()]
    try:
        root.train(training)
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _choices_of_axes(call: Invocation, batches: Batches) -> list[Axes]:
    """The batch with the axes of ids and masks and those that have varied, and then the batch alone."""

    def varies(at: int, axis: int) -> bool:
        x = call.tensors[at]
        is_sequence = x.ndim == 2 and not x.is_floating_point()
        return axis == 0 or is_sequence or any(shapes[at][axis] != x.shape[axis] for shapes in batches.shapes)

    most = [[varies(at, axis) for axis in range(x.ndim)] for at, x in enumerate(call.tensors)]
    batch = [[axis == 0 for axis in range(x.ndim)] for x in call.tensors]
    if not any(x.ndim and len(x) > 1 for x in call.tensors):
        return [most] if most != batch else []
    return [most, batch] if most != batch else [batch]


def _input_names(step: "TrainStep", call: Invocation) -> list[str]:
    """After the parameters of the loss function, with numbers where one holds several tensors."""
    try:
        parameters = list(inspect.signature(step._loss_fn or step._module.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    labels = [p.name for p in parameters[bool(step._loss_fn) :] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    labels += [f"input{at}" for at in range(len(labels), len(call.args))]
    names = []
    for label, value in [*zip(labels, call.args, strict=False), *call.kwargs.items()]:
        for name, item in value.items() if isinstance(value, dict) else [(label, value)]:
            count = len(Flattened(item).tensors)
            names += [str(name)] if count == 1 else [f"{name}{at}" for at in range(count)]
    return (
        names if len(set(names)) == len(call.tensors) else [f"input{at}" for at in range(len(call.tensors))]
    )


class _Weights:
    """The tensors that the captures read and the rest of the module's state, each once."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._own_names = module, set(module.state_dict())
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}

    def place(self, name: str, tensor: Tensor) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            if name not in self._own_names and (name in self.names or not tensor.requires_grad):
                name = f"anfora.{len(self.tensors)}.{name}"
            self.names.append(name)
            self.tensors.append(tensor)
        return self._places[id(tensor)]

    def graph(self, capture: Capture) -> Graph:
        return Graph(
            capture.model,
            [(self.place(name, tensor), Meta.of(tensor).order) for name, tensor in capture.weights],
            [self.place(name, tensor) for name, tensor in capture.copied],
            size_guards(capture.sizes) if capture.sizes else [],
        )

    def add_unused(self) -> None:
        for name, tensor in [*self._module.named_parameters(), *self._module.named_buffers()]:
            if name in self._own_names and tensor.dtype in STORED_AS and tensor.layout == torch.strided:
                self.place(name, tensor)


def _describe(
    step: "TrainStep", algorithm: Algorithm, call: Invocation, axes: Axes | None, evaluates: bool
) -> Export:
    weights, inference = _Weights(step._module), None
    capture = Capture(step._objective, step._cache, call, axes)
    if axes and all(isinstance(size, int) or size.is_Integer for size in capture.signature[0]):
        raise Error("the step depends on the sizes of its inputs")
    training = weights.graph(capture)
    if evaluates:
        with _mode(step._module, training=False):
            try:
                other = Capture(step._objective, step._cache, call, axes)
            except Refused as why:
                raise Error(str(why)) from None
        if other.signature != capture.signature:
            raise Error("the step must take and give the same tensors after `eval()` as before")
        inference = weights.graph(other)
    weights.add_unused()

    optimizer, parts, state = step._optimizer, dict[tuple[int, int], list[int]](), []
    places = {id(tensor): at for at, tensor in enumerate(weights.tensors) if tensor.requires_grad}
    for position, group in enumerate(optimizer.param_groups):
        for parameter in (p for p in group["params"] if id(p) in places):
            own = dict(optimizer.state.get(parameter, {}))
            if step._pending and parameter.grad is not None:
                own["gradient_sum"] = parameter.grad * step._micro_batches
            updates = int(own.pop("step", own.get("momentum_buffer") is not None))
            at = places[id(parameter)]
            parts.setdefault((position, updates), []).append(at)
            state += [(f"{weights.names[at]}.{k}", _pack(v)) for k, v in own.items() if isinstance(v, Tensor)]
    return Export(
        training,
        inference,
        _input_names(step, call),
        [(name, _pack(x), x.requires_grad) for name, x in zip(weights.names, weights.tensors, strict=True)],
        # Drawing it would change the run that goes on in PyTorch.
        hash((torch.initial_seed(), *parts)) >> 2,
        [_optimizer(step, algorithm, group) for group in optimizer.param_groups],
        [(members, position, updates) for (position, updates), members in parts.items()],
        state,
        step._micro_batches,
        step._pending,
    )


def _optimizer(
    step: "TrainStep", algorithm: Algorithm, group: dict[str, Any]
) -> tuple[str, list[tuple[str, float]]]:
    name, settings = algorithm.settings(group)
    if step._max_grad_norm is not None:
        settings.append(("max_grad_norm", float(step._max_grad_norm)))
    return name, settings


def _pack(tensor: Tensor) -> Incoming:
    stored = torch.empty(tensor.shape, dtype=STORED_AS[tensor.dtype], device="cpu").copy_(tensor.detach())
    return _TYPE_NAMES[stored.dtype], tuple(stored.shape), stored.flatten().view(torch.uint8).numpy()
