"""What training and evaluation steps share: finding the capture that fits a call, or making one."""

import abc
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from anfora._model import budget
from anfora._native import Error, TorchDevice, TorchProgram
from anfora.torch._capture import Capture
from anfora.torch._nested import Outline, flatten, unflatten
from anfora.torch._program import Program, Propose, Shapes, native_device, setting_for
from anfora.torch._sizes import Sizes

# The least recently used captures are dropped beyond this many.
MAX_CAPTURES = 16
_MAX_SHAPES = 4096
# How many values Python code may find at one place. Each costs a capture.
_MAX_VALUES = 8

# The most bytes of temporaries, and the optimisations to go without.
Limits = tuple[int | None, list[str]]


class Variant:
    """A capture, and the calls for which it holds."""

    def __init__(self, capture: Capture, kind: Hashable, inputs: list[Tensor], limits: Limits) -> None:
        self.capture, self.kind, self._limits = capture, kind, limits
        self.setting = setting_for(capture.device)
        self.shapes = {tuple(x.shape for x in inputs)}
        self.copied_shapes = tuple(x.shape for x in capture.copied)
        written = [(inputs + capture.copied)[at] for at in capture.written_inputs]
        self._output_types = capture.output_types + [(x.dtype, x.device) for x in written]

    @property
    def device(self) -> TorchDevice:
        return native_device(self.capture.device, self.setting).within(*self._limits)

    def is_current(self) -> bool:
        return self.capture.watch.holds() and setting_for(self.capture.device) == self.setting

    def admits(self, shapes: Shapes) -> bool:
        if self.capture.sizes is None or not self.capture.sizes.admits(shapes):
            return False
        if len(self.shapes) == _MAX_SHAPES:
            self.shapes.clear()
        self.shapes.add(shapes)
        return True

    def assumptions_hold(self, inputs: list[Tensor]) -> bool:
        return all(assumption.holds(inputs) for assumption in self.capture.assumptions)

    def program(self, native: TorchProgram) -> Program:
        return Program(native, self.capture.device, self._output_types)

    def run(
        self,
        program: Program,
        inputs: list[Tensor],
        shapes: Shapes,
        key: int | None,
        hyper: Any = None,
        propose: Propose | None = None,
    ) -> list[Tensor]:
        capture = self.capture
        if capture.copied:
            inputs, shapes = inputs + capture.copied, shapes + self.copied_shapes
        if capture.needs_contiguous_inputs and any(
            x.storage_offset() or not x.is_contiguous() for x in inputs
        ):
            raise Error(
                "a step that calls `as_strided` on an input needs inputs with memory of their own: clone them"
            )
        for at in capture.written_inputs:
            if any(other != at and _overlap(inputs[at], x) for other, x in enumerate(inputs)):
                raise Error(
                    f"the step writes to input tensor {at}, which shares memory with another: pass a copy"
                )
        return program.run(inputs, shapes, key, hyper, propose)

    def results(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> Any:
        """Repeats on the caller's tensors what the function writes to them, and gives what it returns."""
        capture = self.capture
        for position, at in enumerate(capture.written_inputs, len(capture.output_types)):
            written, value = (inputs + capture.copied)[at], outputs[position]
            (written if value.requires_grad else written.detach()).copy_(value)
        return unflatten(capture.outline, iter(outputs))


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size() * bool(x.numel())

    return max(a.data_ptr(), b.data_ptr()) < min(end(a), end(b))


V = TypeVar("V", bound=Variant)


class Step(abc.ABC, Generic[V]):
    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        memory_budget: int | None = None,
        disable: Iterable[str] = (),
    ) -> None:
        if not isinstance(module, nn.Module):
            raise Error(f"expected a torch.nn.Module, but got a {type(module).__name__}")
        self._module, self._function = module, function
        self._limits = budget(memory_budget), [disable] if isinstance(disable, str) else list(disable)
        self._lock = threading.Lock()
        # The most recently used first.
        self._variants: list[V] = []
        # The kinds of call whose sizes could not be made symbolic.
        self._static: set[Hashable] = set()
        self._captures = 0
        # The values that Python code has read, by their place and their order among those read there.
        self._values: dict[tuple[str, int], set[Any]] = {}

    @property
    def captures(self) -> int:
        """How many times the Python code has been recorded and compiled."""
        return self._captures

    @abc.abstractmethod
    def _compile(self, capture: Capture, kind: Hashable, inputs: list[Tensor]) -> V:
        """Compiles for the shapes of `inputs` too, so that any fault shows now."""

    def _varying_axes(self, kind: Hashable, inputs: list[Tensor]) -> list[list[bool]] | None:
        """Symbols make a capture slower, so they come only once some size has been seen to vary.

        Then they stand for it, for the batch, and for the axes of ids and masks. The arithmetic on an
        image's sides can take minutes, and is left alone unless they have varied.
        """
        seen = [next(iter(v.shapes)) for v in self._variants if v.kind == kind and v.is_current()]

        def varies(at: int, axis: int) -> bool:
            has_varied = any(shapes[at][axis] != inputs[at].shape[axis] for shapes in seen)
            return has_varied or axis == 0 or (inputs[at].ndim == 2 and not inputs[at].is_floating_point())

        return [[varies(at, axis) for axis in range(x.ndim)] for at, x in enumerate(inputs)] if seen else None

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[V, list[Tensor], Shapes]:
        inputs: list[Tensor] = []
        outline = flatten(args, inputs), flatten(kwargs, inputs) if kwargs else None
        shapes = tuple([x.shape for x in inputs])
        types = tuple([(x.dtype, x.device, x.requires_grad, x.ndim) for x in inputs])
        kind = outline, types, torch._C._is_any_autocast_enabled() and _autocast_state()
        variants = self._variants
        for at, variant in enumerate(variants):
            if (
                variant.kind == kind
                and (shapes in variant.shapes or variant.admits(shapes))
                and variant.is_current()
                and (not variant.capture.assumptions or variant.assumptions_hold(inputs))
            ):
                if at:
                    variants.insert(0, variants.pop(at))
                return variant, inputs, shapes
        variant = self._add(outline, kind, inputs)
        self._count_values(variant.capture)
        variants.insert(0, variant)
        self._captures += 1
        del variants[MAX_CAPTURES:]
        return variants[0], inputs, shapes

    def _count_values(self, capture: Capture) -> None:
        """Refuses to go on capturing for a value that keeps changing."""
        reads: Counter[str] = Counter()
        for assumption in capture.assumptions:
            reads[assumption.origin] += 1
            values = self._values.setdefault((assumption.origin, reads[assumption.origin]), set())
            if len(values | {assumption.value}) > _MAX_VALUES:
                raise Error(
                    f"{assumption.origin}: a size or a Python number that comes from a tensor has had over "
                    f"{_MAX_VALUES} values, and each needs a capture: use `torch.where` or a mask instead"
                )
            values.add(assumption.value)

    def _add(self, outline: tuple[Outline, Outline], kind: Hashable, inputs: list[Tensor]) -> V:
        def function(fakes: list[Tensor]) -> Any:
            remaining = iter(fakes)
            args = unflatten(outline[0], remaining)
            return self._function(
                self._module, *args, **unflatten(outline[1], remaining) if outline[1] else {}
            )

        if kind not in self._static and (axes := self._varying_axes(kind, inputs)):
            try:
                return self._compile(Capture(self._module, function, inputs, Sizes(axes)), kind, inputs)
            except Exception:
                variant = self._compile(Capture(self._module, function, inputs), kind, inputs)
                self._static.add(kind)
                return variant
        return self._compile(Capture(self._module, function, inputs), kind, inputs)


def _autocast_state() -> Hashable:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )
