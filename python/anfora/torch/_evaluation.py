"""The compiled evaluation step."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from anfora.torch._capture import Capture
from anfora.torch._explain import Explanation, explanation
from anfora.torch._program import address_of, check_apart, random_key
from anfora.torch._step import Limits, Step, Variant


class Lender:
    """Tells programs where a capture's weights are, whenever one has moved."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._addresses: list[int] | None = None

    def moved(self) -> list[int] | None:
        addresses = list(map(address_of, self._capture.weights))
        if addresses == self._addresses:
            return None
        check_apart(self._capture.weights, self._capture.names, self._capture.written_weights)
        self._addresses = addresses
        return addresses


class _Evaluation(Variant):
    def __init__(self, capture: Capture, kind: Hashable, inputs: list[Tensor], limits: Limits) -> None:
        super().__init__(capture, kind, inputs, limits)
        self.forward = self.program(capture.model.evaluation(self.device))
        self.forward.plan(tuple(x.shape for x in inputs) + self.copied_shapes)
        self.lender = Lender(capture)


class EvalStep(Step[_Evaluation]):
    """What `eval_step` returns."""

    def _compile(self, capture: Capture, kind: Hashable, inputs: list[Tensor]) -> _Evaluation:
        return _Evaluation(capture, kind, inputs, self._limits)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            variant, inputs, shapes = self._find(args, kwargs)
            capture = variant.capture
            if (addresses := variant.lender.moved()) is not None:
                variant.forward.native.lend(addresses)
            outputs = variant.run(
                variant.forward, inputs, shapes, random_key() if capture.takes_key else None
            )
            increment_version(capture.written_weights)
            return variant.results(inputs, outputs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The optimised graph and the kernels that this call would run."""
        with self._lock:
            variant, inputs, _ = self._find(args, kwargs)
            return explanation(variant, variant.forward, inputs)


def eval_step(
    module: nn.Module, fn: Callable[..., Any] | None = None, *, disable: Iterable[str] = ()
) -> EvalStep:
    """Compiles `fn(module, *args, **kwargs)`, or else `module(*args, **kwargs)`, under `torch.no_grad()`.

    The step reads the module's own parameters and buffers, and follows its `train()` or `eval()` mode.
    `disable` names optimisations to go without.
    """

    def evaluate(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return module(*args, **kwargs) if fn is None else fn(module, *args, **kwargs)

    return EvalStep(module, evaluate, disable=disable)
