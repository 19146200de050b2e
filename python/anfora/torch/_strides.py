"""Records the operators that lay a new shape over a tensor's memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from anfora.torch._recorder import Recorder


def _memory_under(recorder: "Recorder", x: Tensor, operator: str) -> Tensor:
    """The whole of a tensor's memory, as a vector that has the tensor's place in autograd's graph."""
    tape, number = recorder.tape, recorder.number(x)
    is_detached = tape.root(number) != tape.root(recorder.number(recorder.owner_of(x)))
    if is_detached and tape.requires_grad(number):
        recorder.refuse(f"aten.{operator}.default is not supported on a leaf that is a view")
    with recorder:
        return recorder.memory_of(x).detach() if is_detached else recorder.memory_of(x)


def absolute_strides(
    recorder: "Recorder", x: Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> list[Any]:
    """The arguments of `as_strided`, with the whole memory as the first."""
    tape, owner = recorder.tape, recorder.owner_of(x)
    # A stand-in starts at the start of its memory, so the real tensor must too.
    if any(fake is owner and real.storage_offset() for real, fake in recorder.borrowed.values()):
        recorder.refuse(
            "aten.as_strided.default is not supported on a parameter that lies inside another tensor"
        )
    recorder.reads_input_strides |= tape.first_number(owner) in recorder.inputs
    memory = _memory_under(recorder, x, "as_strided")
    offset = recorder.fake(x).storage_offset() if storage_offset is None else storage_offset
    return [memory, size, stride, offset]


def resize(recorder: "Recorder", x: Tensor, size: Sequence[Any], memory_format: Any = None) -> Tensor:
    """`resize_`: the tensor becomes a dense run of its memory, which grows by zeros if it must."""
    tape, owner = recorder.tape, recorder.owner_of(x)
    if memory_format is None and tuple(size) == x.shape:
        return x
    if memory_format not in (None, torch.contiguous_format):
        recorder.refuse(f"aten.resize_.default is not supported with {memory_format}")
    if tape.first_number(owner) in recorder.inputs or any(f is owner for _, f in recorder.borrowed.values()):
        recorder.refuse("aten.resize_.default is not supported on an input, parameter or buffer: clone it")
    if tape.requires_grad(recorder.number(x)):
        recorder.refuse("aten.resize_.default cannot resize a tensor that requires a gradient")
    start, count = x.storage_offset(), math.prod(size)
    memory = old = _memory_under(recorder, x, "resize_")
    with recorder:
        if start + count > old.numel():
            memory = torch.cat([old, old.new_zeros(start + count - old.numel())])
        resized = memory[start : start + count].view(list(size))
    with recorder.paused():
        x.set_(resized.untyped_storage(), start, resized.shape, resized.stride())
    if memory is not old:
        recorder.retire(old, "a view that was made before `resize_` enlarged its memory is not supported")
    tape.alias(x, recorder.number(resized))
    recorder.adopt(memory)
    return x
