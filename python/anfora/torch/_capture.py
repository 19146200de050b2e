"""One recording of a function, imported as an IR module."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode

from anfora import _native
from anfora._native import Error
from anfora.torch._autograd import Autograd
from anfora.torch._functions import recording_custom_functions
from anfora.torch._modules import Modules
from anfora.torch._nested import Outline, flatten
from anfora.torch._sizes import Sizes
from anfora.torch._tape import STORED_AS, as_real, memory_order

# Takes the input tensors, and gives any nest of tensors.
Function = Callable[[list[Tensor]], Any]

# A recording patches classes, so there is one at a time.
_recording = threading.RLock()


class Capture:
    """The module takes the call's tensors, then `copied`, then a random key if it needs one.

    Its weights are `weights`, whose memory it shares. It gives the function's tensors, and then the
    new value of each input that the function writes to.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Function,
        inputs: Sequence[Tensor],
        sizes: Sizes | None = None,
    ) -> None:
        self.sizes = sizes
        with _recording:
            modules = Modules(module)
            with modules.guarded(), _modes(modules, sizes):
                shapes = [sizes.symbolic(x.shape) if sizes else x.shape for x in inputs]
                modules.recorder.assumptions.symbols = sizes.hints if sizes else {}
                fakes, result = run_recorded(modules, function, inputs, shapes)
                outputs: list[Tensor] = []
                self.outline: Outline = flatten(result, outputs)
                numbers = [modules.recorder.number(output) for output in outputs]
                assigned = modules.record_assignments()
                # A second call shows whether what the first has left in the modules is state.
                if left := modules.left_behind():
                    with modules.recorder.forbidding(left):
                        run_recorded(modules, function, inputs, shapes)
        recorder, tape = modules.recorder, modules.recorder.tape
        if recorder.refusals:
            raise Error(recorder.refusals[0])
        # A step makes its checks on the way to its first tensor.
        if recorder.assumptions.guards and not outputs:
            raise Error(f"{recorder.assumptions.guards[0]}: return this test's tensor, and not its value")

        borrowed = {key: (real, tape.first_number(fake)) for key, (real, fake) in recorder.borrowed.items()}
        for before, key in assigned:
            # Eager code leaves the old tensor as it is, and its maker may still have it.
            old, number = borrowed[id(before[key])]
            borrowed[id(old)] = old.detach().clone(), number
            modules.replace(before, key, borrowed[id(old)][0])
        self.device = _device_of([*inputs, *(real for real, _ in borrowed.values()), *outputs])
        self.weights: list[Tensor] = []
        self.names: list[str] = []
        self.copied: list[Tensor] = []
        self.copied_names: list[str] = []
        weights: list[dict[str, Any]] = []
        parameters = [(f"input{at}", number) for at, number in enumerate(fakes)]
        for identity, (real, number) in borrowed.items():
            name = modules.tensor_names.get(identity, [f"tensor{len(self.names) + len(self.copied)}"])[0]
            order, dtype = memory_order(as_real(real)), as_real(real).dtype
            if order is not None and real.device == self.device and STORED_AS[dtype] == dtype:
                weights.append(
                    {"name": name, "tensor": number, "trainable": real.requires_grad, "order": order}
                )
                self.weights.append(real)
                self.names.append(name)
            elif real.is_complex():
                raise Error(f"`{name}` is complex, and so must be dense in memory and on {self.device}")
            else:
                parameters.append((name, number))
                self.copied.append(real)
                self.copied_names.append(name)

        symbols = self.sizes.hints if self.sizes else {}
        text = tape.to_json(symbols=symbols, inputs=parameters, weights=weights, results=numbers)
        self.model = _native.TorchModel(text, tape.constant_bytes())
        self.takes_key, self.written_inputs = self.model.takes_key, self.model.written_inputs
        self.written_weights = [self.weights[at] for at in self.model.written_weights]
        self.output_types = [(output.dtype, output.device) for output in outputs]
        self.output_is_tracked = [tape.requires_grad(number) for number in numbers]
        self.output_is_tracked += [not tape.is_leaf(parameters[at][1]) for at in self.written_inputs]
        self.needs_contiguous_inputs = recorder.reads_input_strides
        self.assumptions = recorder.assumptions.made
        self.watch = modules.watch()
        self.watch.tensors(self.weights + self.copied)


@contextlib.contextmanager
def _modes(modules: Modules, sizes: Sizes | None) -> Iterator[None]:
    autograd = Autograd(modules.recorder)
    with (
        FakeTensorMode(shape_env=sizes.environment if sizes else None, allow_fallback_kernels=False),
        enable_python_dispatcher() if sizes else contextlib.nullcontext(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        recording_custom_functions(autograd),
        modules.recorder,
        autograd,
    ):
        try:
            yield
        finally:
            # It may hold fake casts of the parameters.
            torch.clear_autocast_cache()


def run_recorded(
    modules: Modules, function: Function, inputs: Sequence[Tensor], shapes: list[Any]
) -> tuple[list[int], Any]:
    """Gives the numbers of the inputs' stand-ins, and the result. The recorder knows this frame by name."""
    recorder, fakes = modules.recorder, []
    for real, shape in zip(inputs, shapes, strict=True):
        with torch._C.DisableTorchFunction():
            if real.layout != torch.strided:
                raise Error(f"an input has the layout {real.layout}, which is not supported")
            fakes.append(recorder.blank(shape, real))
            if real.requires_grad:
                recorder.tape.track(recorder.number(fakes[-1]))
    numbers = list(map(recorder.number, fakes))
    recorder.varying.update(numbers)
    recorder.inputs += numbers
    recorder.assumptions.batch, recorder.assumptions.numbers = inputs, numbers
    return numbers, function(fakes)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    accelerators = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(accelerators) > 1 or any(device.type != "cuda" for device in accelerators):
        names = ", ".join(sorted(map(str, accelerators)))
        raise Error(f"a step runs on the CPU or on one CUDA device, but its tensors are on {names}")
    return accelerators.pop() if accelerators else torch.device("cpu")
