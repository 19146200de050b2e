"""The back end of `torch.compile(model, backend="anfora")`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version
from torch.utils._python_dispatch import _get_current_dispatch_mode

from anfora._native import Error
from anfora.torch._capture import Capture
from anfora.torch._evaluation import Lender
from anfora.torch._program import Program, Shapes, random_key
from anfora.torch._recorder import Recorder
from anfora.torch._step import Limits, Step, Variant


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs into a forward and a backward program."""
    if any(settings.values()):
        raise Error(f"the anfora back end takes no settings, but is given {settings}")
    return _Graph(graph)


@dataclass
class _View:
    """A result that shares the memory of an input or of another result, which its user may write to."""

    base: int
    of_input: bool
    shape: list[int]
    strides: list[int]
    offset: int
    requires_grad: bool


class _Halves(Variant):
    def __init__(self, capture: Capture, kind: Hashable, inputs: list[Tensor], limits: Limits) -> None:
        super().__init__(capture, kind, inputs, limits)
        for name, tensor in zip(
            capture.names + capture.copied_names, capture.weights + capture.copied, strict=True
        ):
            if tensor.requires_grad:
                raise Error(f"`{name}` requires a gradient, but Dynamo has not made it an input of the graph")
        self.tracked = [at for at, is_tracked in enumerate(capture.output_is_tracked) if is_tracked]
        self.variables = [at for at, x in enumerate(inputs) if x.requires_grad]
        self.lender = Lender(capture)
        if not (self.tracked and self.variables):
            self.forward, self.backward = self.program(capture.model.evaluation(self.device)), None
        else:
            forward, backward, self.reads_input, self.has_gradient = capture.model.split(
                self.device, self.tracked, self.variables
            )
            self.forward, self.backward = self.program(forward), Program(backward, capture.device, [])
        self.forward.plan(tuple(x.shape for x in inputs) + self.copied_shapes)

    def lend(self) -> None:
        if (addresses := self.lender.moved()) is not None:
            for program in filter(None, (self.forward, self.backward)):
                program.native.lend(addresses)


class _Graph(Step[_Halves]):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph, self._record)
        for node in graph.graph.nodes:
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                node.target, node.kwargs = _call, {}
        graph.recompile()
        placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
        examples = [node.meta.get("example_value") for node in placeholders]
        # Dynamo passes a Python float that has been seen to change as a tensor, which it reads back.
        self._floats = [
            at
            for at, node in enumerate(placeholders)
            if node.users and all(user.target == "item" for user in node.users)
        ]
        tensors = {at: x for at, x in enumerate(examples) if isinstance(x, Tensor) and at not in self._floats}
        self._symbolic_axes = [[not isinstance(size, int) for size in x.shape] for x in tensors.values()]
        places = {str(size): (at, axis) for at, x in tensors.items() for axis, size in enumerate(x.shape)}
        # The integer arguments that only repeat a tensor's size, and where that is.
        self._sizes = {
            at: places[str(x)]
            for at, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and str(x) in places
        }

    def _compile(self, capture: Capture, kind: Hashable, inputs: list[Tensor]) -> _Halves:
        return _Halves(capture, kind, inputs, self._limits)

    def _varying_axes(self, kind: Hashable, inputs: list[Tensor]) -> list[list[bool]] | None:
        return self._symbolic_axes if any(map(any, self._symbolic_axes)) else None

    def _record(self, graph: fx.GraphModule, grad_enabled: bool, *args: Any) -> Any:
        arguments = list(args)
        for at, (tensor, axis) in self._sizes.items():
            arguments[at] = args[tensor].shape[axis]
        with torch.set_grad_enabled(grad_enabled):
            results = list(graph(*arguments))
            grad_enabled = torch.is_grad_enabled()
        with torch.enable_grad():
            return *_without_aliases(results, args), grad_enabled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> Any:
        arguments = list(args)
        for at in self._sizes:
            arguments[at] = None
        for at in self._floats:
            arguments[at] = np.asarray(args[at].item())[()]
        with self._lock:
            halves, inputs, shapes = self._find((torch.is_grad_enabled(), *arguments), {})
        if halves.backward:
            outputs = _Differentiable.apply(self, halves, shapes, *inputs)
        else:
            outputs = self.forward(halves, inputs, shapes)[0]
        results, bases, grad_enabled = halves.results(inputs, outputs)
        for at, view in enumerate(results):
            if isinstance(view, _View):
                base = (args if view.of_input else bases)[view.base].contiguous()
                base = base if view.requires_grad else base.detach()
                results[at] = base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)
        torch.set_grad_enabled(grad_enabled)
        return results

    def forward(
        self, halves: _Halves, inputs: list[Tensor], shapes: Shapes
    ) -> tuple[list[Tensor], int | None]:
        key = random_key() if halves.capture.takes_key else None
        with self._lock:
            halves.lend()
            outputs = halves.run(halves.forward, inputs, shapes, key)
        increment_version(halves.capture.written_weights)
        return outputs, key

    def backward(self, halves: _Halves, inputs: list[Tensor]) -> list[Tensor]:
        assert halves.backward
        with self._lock:
            halves.lend()
            return halves.backward.run(inputs, tuple(x.shape for x in inputs), None)


class _Differentiable(torch.autograd.Function):
    """Autograd keeps each call's saved values, so any number of calls may await their backward pass."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, halves: _Halves, shapes: Shapes, *inputs: Tensor) -> Any:
        outputs, key = graph.forward(halves, list(inputs), shapes)
        count = len(halves.capture.output_is_tracked)
        given = [*inputs, *halves.capture.copied, *([] if key is None else [torch.tensor(key)])]
        kept = [
            x if is_read else x.new_empty((0, *x.shape))
            for x, is_read in zip(given, halves.reads_input, strict=True)
        ]
        ctx.save_for_backward(*kept, *outputs[count:])
        ctx.mark_non_differentiable(*(outputs[at] for at in range(count) if at not in halves.tracked))
        ctx.graph, ctx.halves, ctx.devices = graph, halves, [x.device for x in inputs]
        return tuple(outputs[:count])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise Error(
                "`create_graph=True` is not supported under torch.compile: use anfora.torch.train_step"
            )
        halves: _Halves = ctx.halves
        found = iter(ctx.graph.backward(halves, [*ctx.saved_tensors, *(seeds[at] for at in halves.tracked)]))
        gradients: list[Tensor | None] = [None] * len(ctx.devices)
        for at, has_gradient in zip(halves.variables, halves.has_gradient, strict=True):
            gradients[at] = next(found).to(ctx.devices[at]) if has_gradient else None
        return None, None, None, *gradients


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _without_aliases(results: list[Any], args: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """Puts a `_View` in place of each result that shares memory, and gives those views' bases too."""
    recorder = _get_current_dispatch_mode()
    assert isinstance(recorder, Recorder)
    owners = [id(recorder.owner_of(y)) if isinstance(y, Tensor) else None for y in results]
    inputs = {id(x): at for at, x in enumerate(args)}
    bases: dict[int, Tensor] = {}
    replaced = []
    for y, owner in zip(results, owners, strict=True):
        if owner is None or (owner not in inputs and owners.count(owner) == 1):
            replaced.append(y)
            continue
        if owner not in inputs and owner not in bases:
            bases[owner] = recorder.memory_of(y)
        base = inputs[owner] if owner in inputs else list(bases).index(owner)
        layout = list(map(int, y.shape)), list(map(int, y.stride())), int(y.storage_offset())
        replaced.append(_View(base, owner in inputs, *layout, y.requires_grad))
    return replaced, list(bases.values())
