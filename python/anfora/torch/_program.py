"""Runs a compiled module on PyTorch's tensors, in their own memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora._native import Error, TorchDevice, TorchProgram, TorchTeam
from anfora.torch._tape import STORED_AS

Shapes = tuple[torch.Size, ...]
TensorType = tuple[torch.dtype, torch.device]
# Called when all is ready for a step among other ranks.
Propose = Callable[[], tuple[TorchTeam, int, int, int]]

_MAX_SHAPES = 4096
_DTYPES = {
    "bool": torch.bool, "i32": torch.int32, "i64": torch.int64,
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
}  # fmt: skip
address_of = Tensor.data_ptr


def setting_for(device: torch.device) -> int:
    """The one of PyTorch's settings that a program depends on: the use of TF32, or the number of threads."""
    if device.type == "cuda":
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return torch.get_num_threads()


@functools.cache
def native_device(device: torch.device, setting: int) -> TorchDevice:
    return (
        TorchDevice.cuda(device.index, bool(setting)) if device.type == "cuda" else TorchDevice.cpu(setting)
    )


def random_key() -> int:
    """Drawn from PyTorch's generator, so that `torch.manual_seed` repeats a run."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def check_apart(tensors: Sequence[Tensor], names: Sequence[str], written: Sequence[Tensor]) -> None:
    """Refuses dense tensors that overlap one of those that are written."""
    is_written = set(map(id, written))
    ranges = sorted((t.data_ptr(), t.data_ptr() + t.nbytes, at) for at, t in enumerate(tensors) if t.numel())
    open_ranges: list[tuple[int, int]] = []
    for start, end, at in ranges:
        if tensors[at].untyped_storage().nbytes() < end - start:
            raise Error(f"the memory of `{names[at]}` has been freed")
        open_ranges = [(other_end, other) for other_end, other in open_ranges if other_end > start]
        for _, other in open_ranges:
            if not is_written.isdisjoint((id(tensors[at]), id(tensors[other]))):
                raise Error(
                    f"`{names[other]}` and `{names[at]}` share memory and the step writes to it: "
                    "to tie weights, use one Parameter for both"
                )
        open_ranges.append((end, at))


class Program:
    """Converts what the native program cannot take as it is, and makes the outputs."""

    def __init__(
        self, native: TorchProgram, device: torch.device, output_types: Sequence[TensorType]
    ) -> None:
        self.native = native
        self._device = device
        self._cuda_index = device.index if device.type == "cuda" else None
        self._output_types = output_types
        self._converts_outputs = any(t != (STORED_AS[t[0]], device) for t in output_types)
        self._outputs: dict[Shapes, list[tuple[list[int], torch.dtype]]] = {}

    def plan(self, shapes: Shapes) -> list[tuple[list[int], torch.dtype]]:
        if len(self._outputs) == _MAX_SHAPES:
            self._outputs.clear()
        self._outputs[shapes] = [(shape, _DTYPES[name]) for shape, name in self.native.plan(shapes)]
        return self._outputs[shapes]

    def run(
        self,
        inputs: Sequence[Tensor],
        shapes: Shapes,
        key: int | None,
        hyper: Any = None,
        propose: Propose | None = None,
    ) -> list[Tensor]:
        device = self._device
        dense = [
            x
            if x.is_contiguous() and x.device == device and STORED_AS[x.dtype] is x.dtype
            else self._convert(x)
            for x in inputs
        ]
        planned = self._outputs.get(shapes) or self.plan(shapes)
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in planned]
        stream = 0 if self._cuda_index is None else torch._C._cuda_getCurrentRawStream(self._cuda_index)
        self.native.run(
            shapes,
            list(map(address_of, dense)),
            list(map(address_of, outputs)),
            key,
            hyper,
            stream,
            propose() if propose else None,
        )
        if self._converts_outputs:
            for at, (dtype, place) in enumerate(self._output_types):
                outputs[at] = outputs[at].to(place, dtype)
        return outputs

    def _convert(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._device, STORED_AS[tensor.dtype]).contiguous()
