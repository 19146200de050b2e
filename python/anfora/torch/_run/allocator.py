"""Lends PyTorch's GPU memory to programs, so that one cache serves both, and counts everything."""

import torch


class Allocator:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size: int) -> int | None:
        try:
            address: int = torch.cuda.caching_allocator_alloc(size, self._device)
        except (torch.OutOfMemoryError, OverflowError):
            return None
        # The block's last user may still be queued, and a program may run on another stream.
        torch.cuda.current_stream(self._device).synchronize()
        return address

    def free(self, address: int) -> None:
        torch.cuda.caching_allocator_delete(address)
