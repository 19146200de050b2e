"""Answers for autograd, which is switched off while a forward pass is recorded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, is_functorch_wrapped_tensor, peek_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from anfora.torch._operators import tensors_in
from anfora.torch._recorder import VALUES_ADVICE, Recorder

_tensor: Any = Tensor
_HOOKS = "backward hooks are not supported"
_BACKWARD = "the step runs the backward pass itself: return the loss, or use `torch.autograd.grad`"
_REFUSED = {
    Tensor.backward: _BACKWARD,
    torch.autograd.backward: _BACKWARD,
    Tensor.register_hook: f"`Tensor.register_hook`: {_HOOKS}",
    Tensor.register_post_accumulate_grad_hook: f"`Tensor.register_post_accumulate_grad_hook`: {_HOOKS}",
    Tensor.retain_grad: "`Tensor.retain_grad` is not supported: a step keeps no gradients",
    _tensor.grad.__set__: "setting `Tensor.grad` is not supported: a step keeps no gradients",
    Tensor.numpy: f"`Tensor.numpy` is not supported: {VALUES_ADVICE}",
    Tensor.__array__: f"converting a tensor to NumPy is not supported: {VALUES_ADVICE}",
    Tensor.__dlpack__: f"`Tensor.__dlpack__` is not supported: {VALUES_ADVICE}",
}


class Autograd(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.tape = recorder, recorder.tape
        # PyTorch turns gradients off before it calls a custom function. This is what the user last set.
        self.grad_enabled = torch.is_grad_enabled()
        # The results of custom functions whose backward pass cannot be differentiated, with their names.
        self.once_differentiable: dict[int, str] = {}
        self._handlers: dict[Any, Callable[..., Any]] = {
            _tensor.requires_grad.__get__: self.requires_grad,
            _tensor.requires_grad.__set__: self._set_requires_grad,
            Tensor.requires_grad_: self._set_requires_grad,
            _tensor.is_leaf.__get__: lambda x: self.tape.is_leaf(recorder.number(x)),
            _tensor.grad_fn.__get__: lambda x: (
                None if self.tape.is_leaf(recorder.number(x)) else _Node(recorder)
            ),
            _tensor.data.__get__: Tensor.detach,
            _tensor.data.__set__: self._set_data,
            Tensor.tolist: lambda x: recorder.fake(x).tolist(),
            torch.autograd.grad: self._grad,
            torch._C._set_grad_enabled: self._set_grad_enabled,
            torch.nn.functional.gaussian_nll_loss: self._gaussian_nll_loss,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (transform := peek_interpreter_stack()) and transform.key() != TransformType.Vmap:
            self.recorder.refuse("`torch.func` transforms are not supported: use `torch.autograd.grad`")
        if isinstance(func, torch._ops.HigherOrderOperator) and func.name() != "autograd_function_apply":
            self.recorder.refuse(f"the higher-order operator `{func.name()}` is not supported")
        if func in _REFUSED:
            self.recorder.refuse(_REFUSED[func])
        is_batched = bool(args) and isinstance(args[0], Tensor) and is_functorch_wrapped_tensor(args[0])
        if func in self._handlers and not is_batched:
            return self._handlers[func](*args, **kwargs)
        if kwargs.get("requires_grad"):
            return self._set_requires_grad(func(*args, **{**kwargs, "requires_grad": False}))
        return func(*args, **kwargs)

    def requires_grad(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, FakeTensor) and id(tensor) not in self.recorder.borrowed:
            return tensor.requires_grad
        if tensor.is_complex():
            return any(map(self.requires_grad, self.recorder.complex.parts(tensor)))
        return (
            self.tape.requires_grad(self.recorder.number(tensor)) or self.recorder.fake(tensor).requires_grad
        )

    def _set_grad_enabled(self, enabled: bool) -> None:
        self.grad_enabled = enabled
        torch._C._set_grad_enabled(enabled)

    def _gaussian_nll_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        self.recorder.assumptions.demand = "no variance is negative"
        try:
            return torch.nn.functional.gaussian_nll_loss(*args, **kwargs)
        finally:
            self.recorder.assumptions.demand = ""

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        recorder = self.recorder
        if requires_grad == self.requires_grad(tensor):
            return tensor
        if isinstance(tensor, torch.nn.Parameter):
            recorder.refuse("changing a parameter's `requires_grad` inside the step is not supported")
        if not tensor.is_floating_point():
            recorder.refuse("only floating-point tensors can require gradients")
        if requires_grad:
            recorder.watch(tensor)
        else:
            self._become(tensor, tensor.detach())
        return tensor

    def _become(self, tensor: Tensor, other: Tensor) -> None:
        if isinstance(tensor, FakeTensor):
            self.tape.alias(tensor, self.recorder.number(other))
        else:
            self.recorder.replaced[id(tensor)] = other

    def _set_data(self, tensor: Tensor, value: Tensor) -> None:
        if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
            self.recorder.refuse("setting `Tensor.data` to another shape, type or device is not supported")
        # The tensor gets new memory, and keeps its place in autograd's graph.
        with torch.enable_grad():
            replacement = tensor.clone()
        with torch.no_grad():
            replacement.copy_(value)
        self._become(tensor, replacement)

    def _grad(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        create_graph: bool = False,
        allow_unused: bool | None = None,
        is_grads_batched: bool = False,
        materialize_grads: bool = False,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        recorder, tape = self.recorder, self.tape
        outputs, inputs = tensors_in(outputs), tensors_in(inputs)
        if is_grads_batched:
            recorder.refuse("`torch.autograd.grad` with `is_grads_batched` is not supported")
        if not all(map(self.requires_grad, outputs + inputs)):
            recorder.refuse("`torch.autograd.grad` is given a tensor that does not require a gradient")
        given = grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
        if any(seed is None and y.numel() != 1 for y, seed in zip(outputs, given, strict=True)):
            recorder.refuse("`torch.autograd.grad` needs `grad_outputs` for a result that is not a scalar")
        seeds = [torch.ones_like(y) if seed is None else seed for y, seed in zip(outputs, given, strict=True)]
        history = tape.history(map(recorder.number, outputs))
        for root in history.intersection(self.once_differentiable) if create_graph else ():
            recorder.refuse(f"a second derivative of {self.once_differentiable[root]} is not supported")
        is_used = [tape.root(recorder.number(x)) in history for x in inputs]
        if not (all(is_used) or allow_unused or materialize_grads):
            recorder.refuse("`torch.autograd.grad` is given an input that is not used: set `allow_unused`")
        gradients = [recorder.blank(x.shape, x) for x in inputs]
        numbers = list(map(recorder.number, gradients))
        arguments = [("outputs", outputs), ("grad_outputs", seeds), ("inputs", inputs)]
        recorder.record("autograd.grad", arguments, numbers, grad=create_graph)
        recorder.varying.update(numbers)
        for number in numbers if create_graph else ():
            tape.track(number, map(recorder.number, outputs + seeds))
        return tuple(
            g if used or materialize_grads else None for g, used in zip(gradients, is_used, strict=True)
        )


class _Node:
    """Stands for a `grad_fn`, of which code may ask only whether there is one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        self._recorder.refuse(f"`grad_fn.{name}` is not supported")
