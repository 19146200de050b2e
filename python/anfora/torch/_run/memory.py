"""Has a step that would not fit the machine recompute its values."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from anfora._native import TorchDevice, TorchProgram
from anfora.torch._run.cache import Cache
from anfora.torch._run.program import Bindings, Planned, Program
from anfora.torch._tape.meta import Meta

# The rest is left for the optimizer's state, the batches, and other processes.
_SHARE = 0.8
# Less is not worth asking the system about.
_SMALL = 1 << 24
# Each limit, and the use that counts toward it: a file, a pattern, and the bytes in its unit.
_LIMITS = (
    [("/proc/meminfo", r"MemAvailable:\s+(\d+)", 1024)],
    [("/sys/fs/cgroup/memory.max", r"(\d+)", 1), ("/sys/fs/cgroup/memory.stat", r"^anon (\d+)", -1)],
    [
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
        ("/sys/fs/cgroup/memory/memory.stat", r"total_rss (\d+)", -1),
    ],
    [
        ("/proc/self/limits", r"Max address space\s+(\d+)", 1),
        ("/proc/self/status", r"VmSize:\s+(\d+)", -1024),
    ],
)


def free_bytes() -> float:
    """What Linux would still give this process. There is no limit where it tells of none."""
    free = math.inf
    for terms in _LIMITS:
        with contextlib.suppress(OSError, IndexError):
            values = (int(re.findall(x, Path(file).read_text(), re.M)[0]) * unit for file, x, unit in terms)
            free = min(free, sum(values))
    return free


class Room:
    """Tells whether the machine has room for one program, at each of its sizes."""

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self._cache, self._applies = cache, device.type == "cpu" and cache.memory_budget is None
        # What it has taken at earlier sizes is not free, but serves the next.
        self._taken = 0

    def if_short(self, needed: int) -> int | None:
        """The bytes that it may take, if it needs more. The first time, the user hears of it."""
        if not self._applies or needed <= max(self._taken, _SMALL):
            return None
        if needed <= (room := _SHARE * (free_bytes() + self._taken)):
            self._taken = needed
            return None
        self._cache.note_shortage()
        return max(int(room), 0)


class Fitted(Program):
    """A program that is built again, to recompute values, once it meets sizes that are too large."""

    def __init__(
        self, build: Callable[[TorchDevice], TorchProgram], target: TorchDevice, device: torch.device,
        outputs: Sequence[Meta], cache: Cache,
    ) -> None:  # fmt: skip
        super().__init__(build(target), device, outputs, cache.pool)
        self._build, self._target = build, target
        self._room: Room | None = Room(cache, device)

    def plan(self, bindings: Bindings) -> Planned:
        results = (planned := super().plan(bindings)).bytes
        room = self._room.if_short(self.native.peak_memory(bindings) + results) if self._room else None
        if room is None:
            return planned
        self.native, self._room = self._build(self._target.recomputing(max(room - results, 0))), None
        return super().plan(bindings)
