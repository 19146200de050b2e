"""Follows one call of a compiled function, from flush to flush."""

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._record import values
from anfora.torch._record.actions import Action, Flag, Key, draw_keys
from anfora.torch._record.arguments import Arguments, Foreign
from anfora.torch._record.checkpoints import Checkpoints
from anfora.torch._record.learn import IN_PARTS, learn
from anfora.torch._record.origin import Unrecordable, origin
from anfora.torch._record.pending import Pending
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._record.threads import Outside, ThreadState, active
from anfora.torch._run.cache import Cache
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.runner import Runner
from anfora.torch._run.segment import Run
from anfora.torch._state.observer import relays
from anfora.torch._tape.call import Call, Kind, tensors_in
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.operators import Operator, aten, operator_of
from anfora.torch._tape.readings import Readings
from anfora.torch._tape.rules import FIXES_NUMBERS, STATIC, Made, Refusal, Rules
from anfora.torch._tape.sizes import Sizes
from anfora.torch._tape.tape import Tape

__all__ = ["Recorder", "active"]

T = TypeVar("T")
_ALREADY = contextlib.nullcontext()


def _before_fork() -> None:
    if recorder := active.recorder:
        with contextlib.suppress(Unrecordable):
            recorder.flush()


def _after_fork() -> None:
    """A loader's worker goes on inside the call that started it, and never returns."""
    if recorder := active.recorder:
        recorder.is_eager = True
        recorder.release_collector()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class Recorder:
    """A dry one, which has a tree of its own, never flushes."""

    stand_in = StandIn
    # Whether the tape must hold everything, with no part left to Python.
    is_export = False

    def __init__(self, cache: Cache, is_dry: bool = False, sizes: Sizes | None = None) -> None:
        self.cache, self.is_dry, self.sizes = cache, is_dry, sizes
        self.rules = Rules(sizes) if sizes else STATIC
        self.thread, self.lock = ThreadState(), threading.RLock()
        self.dispatch: Any = None
        self.api: Any = None
        self.observer: Any = None
        self.extensions: Any = None
        self.rehearsal: Any = None
        # Is given the recorder, `Module._call_impl` and its arguments.
        self.call_module: Callable[..., Any] = Recorder.relay
        self.is_in_module = self.holds_collector = False
        self.autocast: Sequence[str] = ()
        # Whether PyTorch is to run every operator but those that draw masks.
        self.is_eager = False
        self.has_flushed = self.has_peeked = False
        # The custom function whose `apply` has begun, and whether gradients were on.
        self.applying: tuple[type, bool] | None = None
        self.detached: weakref.ref[Tensor] | None = None
        # Whether new floats come from something that is known to change.
        self.expects_change = False
        # Whether an operator whose fixed number changes is to be recorded in parts.
        self.parts_changes, self.is_in_parts = True, False
        # Whether the tape alone could stand for the call, given the actions that fill in its inputs.
        self.is_whole = True
        self.actions: list[Action] = []
        # The tensors that have been made from Python's data, by `id`.
        self.constants: dict[int, Tensor] = {}
        # The backward passes that are waiting for a custom function.
        self.passes: list[Any] = []
        self.readings = Readings()
        # For a dry run, those of a real run of the same call.
        self.earlier: Readings | None = None
        # The user's code may have caught it.
        self.refusal: Error | None = None
        self.checkpoints = Checkpoints(weakref.proxy(self))
        self.pending = self._begin()

    def _begin(self) -> Pending:
        run = Run([], self.sizes, ranks=self.cache.ranks)
        return Pending(self.cache, Call() if self.is_dry else self.cache.root, run)

    def origin(self) -> str:
        return origin(self.cache.name_of)

    def outside(self, autocast: Sequence[str] = (), keeps_modes: bool = False) -> Outside:
        return Outside(self.thread, autocast, keeps_modes)

    @relays
    def relay(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls the user's code from the recorder's own."""
        modes = map(_private.get_function_stack_at, range(_private.len_torch_function_stack()))
        is_off = self.api not in modes
        if is_off:
            _private.push_on_torch_function_stack(self.api)
        try:
            with _private.EnableTorchFunction():
                return function(*args, **kwargs)
        finally:
            if is_off:
                _private.pop_torch_function_stack()

    def release_collector(self) -> None:
        if self.holds_collector:
            self.holds_collector = False
            gc.enable()

    def slot(self, tensor: Tensor) -> int:
        if not isinstance(tensor, StandIn):
            return self.pending.borrow(tensor)
        return tensor._slot if tensor._owner is self else self.pending.borrow(real(tensor))

    def new(self, slot: int, meta: Meta) -> StandIn:
        make = _private.make_wrapper_subclass
        if self.sizes:
            # Else PyTorch works that out in symbols, which takes half of a capture's time.
            make = functools.partial(make, storage_size=meta.span)
        stand_in: StandIn = make(self.stand_in, meta[0], meta[1], 0, None, meta[2], torch.strided, meta[3])
        # C++ that no mode sees would otherwise get a null pointer.
        _private.forbid_data_pointer(stand_in)
        stand_in._slot, stand_in._owner = slot, self
        self.pending.stand_ins[slot] = weakref.ref(stand_in)
        return stand_in

    def rebind(self, stand_in: StandIn, other: Any) -> None:
        """Moves a stand-in to the slot of another, which nobody holds."""
        del self.pending.stand_ins[stand_in._slot]
        stand_in._slot = other._slot
        self.pending.stand_ins[other._slot] = weakref.ref(stand_in)

    def operate(self, operator: Operator, args: Sequence[Any], kwargs: Any, lifts: Any = None) -> Any:
        """Gives the operator's result, or a `Refusal`."""
        found, pending, lifts = Arguments(self), self.pending, lifts or operator.lifts
        if len(args) < len(operator.padding):
            args = [*args, *operator.padding[len(args) :]]
        try:
            frozen = tuple(map(found.frozen, args, lifts))
            named = kwargs and [(k, found.frozen(v, lifts[operator.positions[k]])) for k, v in kwargs.items()]
        except Foreign as why:
            return Refusal(why.args[0] and f"{operator} on {why.args[0]}")
        numbers, grad = found.numbers, torch.is_grad_enabled()
        length = numbers[1] - numbers[0] if numbers and operator.base_name == "slice" else None
        key = operator, frozen, tuple(named), grad, tuple(found.slots), length, torch.get_default_dtype()
        call = pending.at.following.get(key) or learn(self, key, numbers)
        if isinstance(call, Refusal):
            is_fixed = call.what == FIXES_NUMBERS
            return self.operate(operator, args, kwargs, [None] * len(lifts)) if is_fixed else call
        rule = call.rule
        for at in rule.pins if self.parts_changes else ():
            if self.is_in_parts or numbers[at] != call.numbers[at]:
                return IN_PARTS
        for operand in rule.writes:
            self.checkpoints.before_write(call.storages[operand])
        pending.at = call
        pending.run.numbers += numbers
        if rule.is_keyed:
            self._add_key()
        outputs = [
            found.tensors[operand] if made is Made.SAME else self.new(slot, meta)
            for slot, (meta, made, operand) in zip(call.results, rule.outputs, strict=True)
        ]
        if rule.writes:
            self._note_writes(operator, [call.storages[operand] for operand in rule.writes])
        return rule.packed(outputs)

    def _note_writes(self, operator: Operator, storages: list[int]) -> None:
        pending = self.pending
        pending.unchecked_writes += storages
        if pending.exposed and not pending.exposed.keys().isdisjoint(storages):
            if operator.writes and operator.overload and not self.is_dry:
                # NumPy may read it at any time.
                return self.flush()
            for slot in storages:
                pending.exposed.pop(slot, None)

    def _add_key(self) -> None:
        numbers = self.pending.run.numbers
        self.cache.is_keyed = True
        self.actions.append(Key(len(numbers)))
        with _private.DisableTorchDispatch():
            numbers += draw_keys(1, self.cache)

    def add(self, kind: Kind, detail: Hashable, operands: Sequence[int], count: int) -> list[StandIn]:
        """Records a call that is no operator."""
        pending, key = self.pending, (kind, detail, tuple(operands), torch.is_grad_enabled())
        if (call := pending.at.following.get(key)) is None:
            call = pending.branch(key, kind, detail)
            call.operands, call.grad, call.origin = key[2], key[3], self.origin()
            call.results = tuple(call.new_slot() for _ in range(count))
        pending.at = call
        metas = pending.ask("results", lambda tape: [tape.metas[slot] for slot in call.results])
        return list(map(self.new, call.results, metas))

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Marks the calls whose values the backward pass is to compute again."""
        is_marked = torch.is_grad_enabled() and not (self.is_eager or self.is_export)

        def mark(is_start: bool) -> None:
            # After an error, the end may come only when the garbage is collected.
            if is_marked and active.recorder is self:
                with self.lock:
                    self.add(Kind.CHECKPOINT, is_start, (), 0)

        mark(is_start=True)
        try:
            yield
        finally:
            mark(is_start=False)

    def standing(self, slot: int) -> tuple[bool, bool]:
        """Whether the tensor in a slot requires a gradient, and whether it is a leaf."""

        def answer(tape: Tape) -> tuple[bool, bool]:
            node = tape.node(slot)
            return node is not None, node is None or node.is_leaf

        if self.detached:
            slot = self.check_detached(slot)
        return self.pending.ask(("standing", slot), answer)

    def check_detached(self, slot: int = -1) -> int:
        """`Variable(x, requires_grad=True)` detaches, and sets the flag with no call that a mode sees."""
        tensor, self.detached = self.detached and self.detached(), None
        with _private.DisableTorchFunction():
            if isinstance(tensor, StandIn) and super(StandIn, tensor).requires_grad:
                is_asked = tensor._slot == slot
                self.set_requires_grad(tensor)
                return tensor._slot if is_asked else slot
        return slot

    def read(self, tensor: Tensor) -> Any:
        with self.lock, _private.DisableTorchFunction():
            return values.read(self, tensor)

    def assume(self, tensor: Tensor) -> Any:
        """What an export takes a value to be."""
        raise NotImplementedError

    def set_requires_grad(self, tensor: Any, requires_grad: bool = True) -> Tensor:
        if requires_grad == tensor.requires_grad and (requires_grad or tensor.is_leaf):
            return tensor  # type: ignore[no-any-return]
        with _private.DisableTorchFunction():
            if not isinstance(tensor, StandIn) and id(tensor) not in self.pending.slots and not self.is_dry:
                self.actions.append(Flag(tensor, requires_grad))
                self.note_change(tensor)
                return tensor.requires_grad_(requires_grad)  # type: ignore[no-any-return]
            if not (isinstance(tensor, StandIn) and tensor.is_leaf and Meta.of(tensor).is_differentiable):
                self.note_change(tensor)
                return self.with_values(lambda: real(tensor).requires_grad_(requires_grad))
            self.is_whole &= tensor._slot not in self.pending.borrowed
            if requires_grad:
                self.rebind(tensor, self.add(Kind.WATCH, None, [tensor._slot], 1)[0])
            else:
                self.rebind(tensor, self.operate(operator_of(aten.detach.default), [tensor], {}))
            return tensor

    def grad_of(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(gradient := self.grad_or_slot(tensor), int):
            return gradient
        made = self.new(gradient, self.pending.ask(("meta", gradient), lambda tape: tape.metas[gradient]))
        self.store_grad(tensor, made)
        return made

    def grad_or_slot(self, tensor: Tensor) -> Tensor | int | None:
        pending = self.pending
        pending.gradient_uses += 1
        if (known := pending.grads.get(id(tensor))) is None:
            # The arguments of a dry run are stand-ins for real tensors.
            if isinstance(tensor, StandIn):
                lender = pending.borrowed.get(tensor._slot)
                return tensor._gradient if lender is None else self.grad_or_slot(lender)
            known = pending.read_grads[id(tensor)] = tensor, tensor.grad
        return known[1]

    def set_grad(self, tensor: Tensor, value: Tensor | None) -> None:
        if value is None or (isinstance(value, Tensor) and _is_like(value, tensor)):
            return self.store_grad(tensor, value)
        # PyTorch judges it.
        self.note_change(tensor)
        self.with_values(lambda: setattr(real(tensor), "grad", value))

    def store_grad(self, tensor: Tensor, value: Tensor | None) -> None:
        pending = self.pending
        pending.gradient_uses += 1
        if not isinstance(tensor, StandIn):
            pending.grads[id(tensor)] = tensor, value
            if self.rehearsal:
                self.note_change(tensor)
        elif tensor._slot in pending.borrowed:
            self.store_grad(pending.borrowed[tensor._slot], value)
        else:
            tensor._gradient = value

    def note_change(self, tensor: Tensor, of_values: bool = False) -> None:
        if self.rehearsal and not isinstance(tensor, StandIn):
            with self.outside():
                self.rehearsal.save(tensor, of_values)

    def note_slow(self, what: str) -> None:
        if self.is_dry:
            raise Unrecordable(self.origin(), f"{what} runs in PyTorch")
        try:
            if what and not self.is_eager:
                self.cache.note_slow(self.origin(), what)
        except Error as why:
            self.refusal = why
            raise

    def with_values(self, function: Callable[[], T]) -> T:
        """Calls a function where every tensor is real, and PyTorch as if nothing were recorded."""
        self.flush()
        with self.outside(self.autocast):
            return function()

    def flush_memory_of(self, tensor: Tensor) -> None:
        """A view that nothing shares is otherwise made real by itself, without the rest of its memory."""
        pending, owner = self.pending, None
        if isinstance(tensor, StandIn) and tensor._owner is self:
            slot, meta = pending.ask(
                ("owner", tensor._slot), lambda tape: (at := tape.storages[tensor._slot], tape.metas[at])
            )
            owner = None if slot in pending.live() or slot in pending.borrowed else self.new(slot, meta)
        self.flush()
        del owner

    def help(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], refusal: Refusal) -> Any:
        """Has PyTorch run one operator."""
        for tensor in _written_by(function, args, kwargs):
            self.checkpoints.before_write(tensor)
        if not refusal.is_suspect:
            self.note_slow(refusal.what)
        if getattr(function, "__name__", "").startswith(("as_strided", "resize", "set_.")):
            self.flush_memory_of(args[0])
        self.flush(in_pytorch=refusal.is_suspect and self._fails(function, args, kwargs))
        args, kwargs = _private.tree_map_only(StandIn, real, (args, kwargs))
        for tensor in tensors_in([args, list(kwargs.values())]) if self.rehearsal else ():
            self.note_change(tensor, of_values=True)
        with self.outside(self.autocast):
            result = function(*args, **kwargs)
            self.checkpoints.note_results(tensors_in(result), tensors_in([args, list(kwargs.values())]))
        if refusal.is_suspect:
            self.note_slow(refusal.what)
        return result

    def _fails(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """A mistake in the arguments is raised before anything has run, if zeros show it too."""
        if self.is_dry:
            return False
        flags = {id(x): (x.requires_grad, x.is_leaf) for x in tensors_in([args, list(kwargs.values())])}

        def zeros(x: Tensor) -> Tensor:
            requires_grad, is_leaf = flags[id(x)]
            value = Meta.of(x).densely().empty().zero_().requires_grad_(requires_grad)
            return value if is_leaf else value.clone()

        with self.outside(self.autocast), torch.random.fork_rng(devices=[]):
            try:
                function(
                    *_private.tree_map_only(Tensor, zeros, args),
                    **_private.tree_map_only(Tensor, zeros, kwargs),
                )
            except Exception:
                return True
        return False

    def flush(self, in_pytorch: bool = False) -> None:
        """Runs the tape so far. Every stand-in that is still held becomes a real tensor."""
        if self.is_dry:
            raise Unrecordable(self.origin(), "Python needs a tensor's values")
        with self.lock:
            pending, self.is_whole = self.pending, False
            if pending.at.depth or pending.grads:
                self.has_flushed = True
                with _ALREADY if self.thread.is_plain() else self.outside(), _private.DisableTorchFunction():
                    self._run(pending, in_pytorch)
            self.pending = self._begin()
            self.actions.clear()
            self.constants.clear()
            self.release_collector()

    def _run(self, pending: Pending, in_pytorch: bool) -> None:
        try:
            stand_ins = pending.live()
            if (runner := pending.at.memo.get(pending.wanted(stand_ins))) is None:
                del stand_ins
                runner, stand_ins = pending.runner(), pending.live()
            values = pending.values(stand_ins)
            if self.rehearsal:
                self.rehearsal.note_flush(runner, values, pending.run)
            if self.passes or in_pytorch:
                self._interpret(runner, values)
            else:
                runner.run(self.cache, values, pending.run, pending.clear_unread_grads)
        except BaseException as why:
            self.refusal = why if isinstance(why, Error) and self.cache.strict else self.refusal
            # PyTorch's own check of a bad index would end a GPU's context, and with it the whole run.
            metas = pending.tape.metas.values() if torch.cuda.is_initialized() else ()
            self.abandon(computes=all(meta.device.type == "cpu" for meta in metas))
            raise
        pending.commit_grads(stand_ins, values)
        if self.api:
            self.checkpoints.note_flush(stand_ins)

    def _interpret(self, runner: Runner, values: Any) -> None:
        interpreter = Interpreter(self.cache, runner.tape, self.pending.run)
        if self.passes:
            self.cache.breaks_in_backward = True
        interpreter.run(values, set(runner.live), {name for each in self.passes for name in each.names})
        while self.passes:
            self.passes.pop().edges = interpreter.edges

    def abandon(self, computes: bool = True) -> None:
        with self.lock, self.outside(), _private.DisableTorchFunction():
            self.cache.progress.stop()
            self.pending.abandon(computes and not self.is_dry)
            self.pending, self.is_whole = self._begin(), False


def _written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not (isinstance(function, _private.OpOverload) and function._schema.is_mutable):
        return []
    pairs = zip(function._schema.arguments, operator_of(function).arguments(args, kwargs), strict=True)
    return tensors_in([value for each, (_, value) in pairs if each.alias_info and each.alias_info.is_write])


def _is_like(a: Tensor, b: Tensor) -> bool:
    return a is not b and a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
