"""Shows a write through `data` or NumPy, which leaves a tensor's version alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anfora import _native
from anfora.torch._run.program import address_of
from anfora.torch._tape.meta import Meta

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(inputs: Sequence[Tensor], watched: list[int]) -> dict[int, int]:
    """Of the inputs at these positions. It waits for a GPU."""
    tensors = {at: inputs[at] for at in watched if inputs[at].untyped_storage().nbytes()}
    on_host = {at: x if x.is_contiguous() else _densely(x) for at, x in tensors.items() if x.is_cpu}
    sums = _native.checksums([(address_of(x), x.nbytes) for x in on_host.values()], torch.get_num_threads())
    return dict(zip(on_host, sums, strict=True)) | by_sums(
        {at: x for at, x in tensors.items() if not x.is_cpu}
    )


def checksum(tensor: Tensor) -> Any:
    """One on a GPU stays there, so that only its comparison waits."""
    return checksums([tensor], [0]) if tensor.is_cpu else sum_of_words(tensor)


def by_sums(tensors: dict[int, Tensor]) -> dict[int, int]:
    sums = torch.stack(list(map(sum_of_words, tensors.values()))).tolist() if tensors else []
    return dict(zip(tensors, sums, strict=True))


def sum_of_words(x: Tensor) -> Tensor:
    """It wraps round, as a wider sum would first copy the tensor."""
    x = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
    return x.view(words := _INTEGERS[x.itemsize]).sum(dtype=words)


def _densely(x: Tensor) -> Tensor:
    return x.detach().permute(Meta.of(x).order).contiguous()
