"""The part of a call that has been recorded and not yet run."""

import contextlib
import gc
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anfora.torch import _private
from anfora.torch._record.aliases import NumpyViews, Writes
from anfora.torch._record.arguments import Foreign, check_plain
from anfora.torch._record.stand_in import StandIn, Values, become
from anfora.torch._run.cache import Cache
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.runner import Runner
from anfora.torch._run.segment import Run
from anfora.torch._tape.call import Borrowed, Call, Kind
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.tape import Tape

T = TypeVar("T")
_UNKNOWN = object()


class Pending:
    def __init__(self, cache: Cache, root: Call, run: Run) -> None:
        self._cache, self.at, self.run = cache, root, run
        self.borrowed: dict[int, Tensor] = {}
        # The slots of those, by `id`.
        self.slots: dict[int, int] = {}
        self.stand_ins: dict[int, weakref.ref[StandIn]] = {}
        # What `grad` is to become, and what it was where that has been read, by the real tensor's `id`.
        # A new gradient that Python has not asked for has no stand-in yet, and is given by its slot.
        self.grads: dict[int, tuple[Tensor, Tensor | int | None]] = {}
        self.read_grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.gradient_uses = 0
        # Copies of the borrowed tensors that NumPy may write to behind PyTorch's back.
        self.exposed: dict[int, Tensor] = {}
        # Takes back what has been done ahead of the tape.
        self.undo: list[Callable[[], None]] = []
        # The conditions that the program checks, and Python takes for true.
        self.truths: set[int] = set()
        # The optimizers that have stepped, by `id`.
        self.stepped: dict[int, Any] = {}
        self.unchecked_writes: list[int] = []
        self._writes = Writes()
        self.numpy_views = cache.numpy_views = cache.numpy_views or NumpyViews()
        self._tape: Tape | None = None

    @property
    def tape(self) -> Tape:
        """Made only when something has to be worked out, which a replay never needs."""
        if self._tape is None:
            self._tape = Tape()
        for call in reversed(list(self.at.back_to(len(self._tape.calls)))):
            self._tape.add(call)
        return self._tape

    def ask(self, question: Hashable, answer: Callable[[Tape], T]) -> T:
        if (known := self.at.memo.get(question, _UNKNOWN)) is _UNKNOWN:
            known = self.at.memo[question] = answer(self.tape)
        return known  # type: ignore[no-any-return]

    def branch(self, key: Hashable, kind: Kind, detail: Any = None) -> Call:
        call = self.at.following[key] = Call(self.at, kind, detail)
        self._cache.size += 1
        self._cache.progress.start()
        return call

    @contextlib.contextmanager
    def side_branch(self) -> Iterator[None]:
        """What is recorded meanwhile is no part of the tape afterwards."""
        names = "borrowed", "slots", "stand_ins", "exposed", "truths", "unchecked_writes"
        kept, at, count = {name: getattr(self, name).copy() for name in names}, self.at, len(self.run.numbers)
        try:
            yield
        finally:
            vars(self).update(kept)
            self.at, self._tape = at, None
            del self.run.numbers[count:]

    def borrow(self, tensor: Tensor, meta: Meta | None = None) -> int:
        slot = self.slots.get(id(tensor))
        if slot is not None and not (slot in self.exposed and self._has_changed(slot)):
            return slot
        check_plain(tensor)
        is_parameter = nn.Parameter in type(tensor).__mro__
        # A copy could not stand for one of these, as it does for others below.
        is_trained = is_parameter or tensor.requires_grad
        if is_trained and self.numpy_views.reach(tensor):
            raise Foreign("a tensor that the call can also reach through NumPy")
        form = meta or (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        key = None if meta else form, tensor.requires_grad, tensor.is_leaf, is_parameter
        if (call := self.at.following.get(key)) is None:
            call = self.branch(key, Kind.BORROW, Borrowed(meta or Meta.of(tensor), *key[1:]))
            call.results, call.origin = (call.new_slot(),), self._cache.name_of(tensor)
        self.at, slot = call, call.results[0]
        self.slots[id(tensor)], self.borrowed[slot] = slot, tensor
        if not (is_trained or tensor.untyped_storage().resizable()) and tensor.ndim:
            with _private.DisableTorchDispatch():
                self.exposed[slot] = tensor.clone()
        return slot

    def _has_changed(self, slot: int) -> bool:
        """If so, the calls so far get the values that they were recorded with."""
        tensor, copy = self.borrowed[slot], self.exposed[slot]
        with _private.DisableTorchDispatch():
            if torch.equal(tensor, copy) or bool(((tensor == copy) | (tensor.isnan() & copy.isnan())).all()):
                return False
        self.borrowed[slot] = self.exposed.pop(slot)
        del self.slots[id(tensor)]
        return True

    def values(self, stand_ins: dict[int, StandIn]) -> Values:
        for slot in list(self.exposed):
            self._has_changed(slot)
        return Values(self.borrowed, stand_ins)

    def writers_of(self, tensor: Tensor) -> set[int]:
        """The borrowed slots through which the tape writes to a real tensor's storage."""
        if self.unchecked_writes:
            self._writes.add(
                {slot: self.borrowed[slot] for slot in self.unchecked_writes if slot in self.borrowed}
            )
            self.unchecked_writes.clear()
        return self._writes.to(tensor)

    def tensor_in(self, slot: int) -> Tensor | None:
        """None if nothing holds it any more."""
        reference = self.stand_ins.get(slot)
        return self.borrowed[slot] if slot in self.borrowed else reference() if reference else None

    def live(self) -> dict[int, StandIn]:
        """The stand-ins that something still holds."""
        torch.clear_autocast_cache()
        borrowed = self.borrowed
        return {
            slot: x
            for slot, held in self.stand_ins.items()
            if (x := held()) is not None and slot not in borrowed
        }

    def wanted(self, live: dict[int, StandIn]) -> tuple[int, ...]:
        """The slots that a flush must fill."""
        return tuple(sorted([*live, *[slot for _, slot in self.grads.values() if type(slot) is int]]))

    def runner(self) -> Runner:
        if (runner := self.at.memo.get(self.wanted(self.live()))) is None:
            gc.collect(0)
            runner = self.ask(wanted := self.wanted(self.live()), lambda tape: Runner(tape, wanted))
        return runner

    def clear_unread_grads(self) -> None:
        """Their memory can then serve the new ones."""
        for identity, (tensor, _) in self.grads.items():
            if identity not in self.read_grads:
                tensor.grad = None

    def commit_grads(self, stand_ins: dict[int, StandIn], values: Values) -> None:
        own = [(x, vars(x).pop("_gradient")) for x in stand_ins.values() if "_gradient" in vars(x)]
        for tensor, gradient in [*self.grads.values(), *own]:
            tensor.grad = values[gradient] if isinstance(gradient, int) else gradient

    def abandon(self, computes: bool) -> None:
        """Changes no real tensor. Stand-ins get their values as far as there are any, and else NaN or 0."""
        while self.undo:
            self.undo.pop()()
        self.grads.clear()
        self.run.customs.clear()
        if not (live := self.live()):
            return
        tape, values = self.tape, dict(self.values({}))
        if computes:
            with contextlib.suppress(Exception):
                run = Run(self.run.numbers)
                Interpreter(self._cache, Tape(tape.needed_for(live)), run, is_pure=True).run(values, live)
        for slot, stand_in in live.items():
            if isinstance(stand_in, StandIn):
                meta, value = tape.metas[slot].hinted(), values.get(slot)
                if value is None:
                    value = meta.densely().empty().fill_(math.nan if meta.is_differentiable else 0)
                vars(stand_in).pop("_gradient", None)
                become(stand_in, value.detach())
