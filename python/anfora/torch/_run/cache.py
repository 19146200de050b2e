"""What a compiled function keeps from call to call, and how much it may compile."""

import functools
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from anfora._model import budget
from anfora._native import Error, TorchDevice
from anfora.torch import _private
from anfora.torch._run.allocator import Allocator
from anfora.torch._run.attention import AttentionKernels, sums_in_fixed_order
from anfora.torch._run.pool import Pool
from anfora.torch._run.progress import Progress
from anfora.torch._run.slabs import Slabs
from anfora.torch._tape.call import Call
from anfora.torch._tape.readings import Counted

# This many calls may compile whatever they meet. After that, one in `_CALLS_PER_CREDIT` may.
_CREDIT = 16
_CALLS_PER_CREDIT = 100
# A tape that has run this often in PyTorch is worth compiling all the same.
_SIGHTINGS = 4
# The least recently used plans are dropped beyond this many.
MAX_PLANS = 256
# The tree of recorded calls is dropped beyond this many.
_MAX_CALLS = 200_000


class PerformanceWarning(UserWarning):
    """Part of a compiled call runs in PyTorch, or runs twice to save memory. Its result is the same."""


def setting_for(device: torch.device) -> tuple[int, ...]:
    """PyTorch's settings that a program depends on: TF32 and the order of sums, or the threads."""
    if device.type == "cuda":
        precision = _private.get_fp32_precision_getter
        return (
            precision("cuda", "matmul") == "tf32",
            precision("cuda", "conv") == "tf32",
            sums_in_fixed_order(),
        )
    return (torch.get_num_threads(),)


@functools.cache
def native_device(device: torch.device, setting: tuple[int, ...]) -> TorchDevice:
    if device.type == "cuda":
        tf32, conv_tf32, _ = map(bool, setting)
        return TorchDevice.cuda(device.index, tf32, conv_tf32, Allocator(device), AttentionKernels(device))
    return TorchDevice.cpu(*setting)


class Cache:
    def __init__(
        self,
        module: nn.Module | None,
        strict: bool,
        memory_budget: int | None = None,
        disable: Iterable[str] = (),
        name: str = "",
    ) -> None:
        self.module, self.strict = module, strict
        self.memory_budget = budget(memory_budget)
        self._disable = [disable] if isinstance(disable, str) else list(disable)
        self.name = name or type(module).__name__
        self.pool, self.slabs, self.progress = Pool(), Slabs(), Progress(self.name)
        self.calls = self.captures = 0
        # What has run in PyTorch, each with its place.
        self.slow: dict[tuple[str, str], None] = {}
        # The calls that have been left to PyTorch whole, by their reason.
        self.declined = Counter[str]()
        self._has_warned = self.is_short = False
        # Whether a loss's gradients may be worked out before `backward` asks for them.
        self.looks_ahead = False
        # Whether a call is only a part of a step, whose rest PyTorch runs.
        self.is_interleaved = False
        # Whether the caller has hooks on saved tensors, as `checkpoint` does, and so wants none kept.
        self.saves_nothing = False
        # Whether a call has changed a tensor from outside it, and the lines whose checkpoints have.
        self.writes_state, self.writing_checkpoints = False, set[str]()
        # Inside `DistributedDataParallel`, the bytes of gradients that it sends at once.
        self.bucket_bytes: int | None = None
        self._credit, self._last_capture = float(_CREDIT), -1
        # The last call that ran a tape in PyTorch for want of credit.
        self.last_unpaid = -1
        # Whether it has drawn masks, which PyTorch would draw otherwise.
        self.is_keyed = False
        # Whether a backward pass has needed values midway, so that PyTorch had better drive the next ones.
        self.breaks_in_backward = False
        # The floats that each place in the code has been given, with the call that first gave each.
        self._sites: dict[Any, dict[Any, int]] = {}
        # Those whose floats are inputs from the start, and those where a number has changed on one tape.
        self.varying_sites: set[Any] = set()
        self.changed_sites: set[Any] = set()
        self._names: tuple[int, dict[int, str]] = -1, {}
        self.ranks: Any = None
        self.numpy_views: Any = None
        self.counted = Counted()
        # Calls a custom function's backward pass, where PyTorch's own has reached it.
        self.rerun: Any = None
        self._forget()

    def _forget(self) -> None:
        self.root, self.size = Call(), 0
        self.optimizers: dict[Any, Any] = {}
        self.singles: dict[Any, Any] = {}
        # Each plan, with the list that holds it and the last call that used it.
        self._plans: OrderedDict[Any, tuple[list[Any], int]] = OrderedDict()

    def begin_call(self) -> None:
        self.calls += 1
        self.pool.turn()
        self.slabs.turn()
        if self.size > _MAX_CALLS:
            self._forget()

    def device(self, device: torch.device) -> TorchDevice:
        target = native_device(device, setting_for(device)).within(self.memory_budget, self._disable)
        return target.interleaved() if self.is_interleaved else target

    def check_options(self) -> None:
        self.device(torch.device("cpu"))

    def name_of(self, part: Tensor | nn.Module) -> str:
        """That of one of the module's layers or tensors, and else nothing."""
        if self._names[0] != self.calls and self.module is not None:
            names: dict[int, str] = {}
            for path, layer in self.module.named_modules():
                names[id(layer)] = path
                for key, x in [*layer._parameters.items(), *layer._buffers.items(), *vars(layer).items()]:
                    if isinstance(x, Tensor):
                        names.setdefault(id(x), f"{path}.{key}".lstrip("."))
            self._names = self.calls, names
        return self._names[1].get(id(part), "")

    def note_floats(self, site: Any, floats: Iterable[Any]) -> bool:
        """Whether a place in the code is given floats that it was not given in an earlier call."""
        seen = self._sites.setdefault(site, {})
        for value in floats if site not in self.varying_sites else ():
            if (
                seen.setdefault(repr(value), self.calls) == self.calls
                and next(iter(seen.values())) < self.calls
            ):
                self.varying_sites.add(site)
        return site in self.varying_sites

    @property
    def must_compile(self) -> bool:
        return self.strict or self.memory_budget is not None or self.ranks is not None

    def may_compile(self, sightings: int) -> bool:
        if self.must_compile or self._last_capture == self.calls:
            return True
        if self._credit + (self.calls - self._last_capture) / _CALLS_PER_CREDIT >= 1:
            return True
        # Plans that are in use must not push each other out.
        is_full = (
            len(self._plans) == MAX_PLANS and self.calls - next(iter(self._plans.values()))[1] < 4 * MAX_PLANS
        )
        return sightings >= _SIGHTINGS and not is_full

    def count_capture(self) -> None:
        if self._last_capture != self.calls:
            earned = (self.calls - self._last_capture) / _CALLS_PER_CREDIT
            self._credit = max(min(self._credit + earned, _CREDIT) - 1, 0)
            self._last_capture = self.calls
            self.captures += 1

    def note_use(self, plan: Any, holder: list[Any]) -> None:
        self._plans[plan] = holder, self.calls
        self._plans.move_to_end(plan)
        if len(self._plans) > MAX_PLANS:
            oldest, (holder, _) = self._plans.popitem(last=False)
            holder[:] = [other for other in holder if other is not oldest]

    def note_slow(self, origin: str, what: str) -> None:
        if self.strict:
            raise Error(f"{origin}: {what} would run in PyTorch, which `strict=True` forbids")
        self.slow[origin, what] = None

    def note_shortage(self) -> None:
        if not self.is_short:
            self.is_short = True
            # With one text and one place, Python shows it once for all the parts of a model.
            text = (
                "a step would not fit the machine's memory, so it computes some values twice, which is slower"
            )
            warnings.warn(text, PerformanceWarning, stacklevel=1)

    def warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            origin, what = next(iter(self.slow))
            advice = "`explain` lists all that does, and `strict=True` makes it an error"
            warnings.warn(
                f"{origin}: {what} runs in PyTorch, which is slower; {advice}",
                PerformanceWarning,
                stacklevel=4,
            )
