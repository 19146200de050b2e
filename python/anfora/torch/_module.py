"""A module that is compiled in place: as a whole where that pays, and else part by part."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from anfora.torch import _private
from anfora.torch._compiled import Compiled
from anfora.torch._record.patches import unpatched
from anfora.torch._skip.edits import Edit, giving_edits
from anfora.torch._skip.nested import Flattened
from anfora.torch._skip.skipper import Family, Skipper

# After this many captures, a module that needs one at most calls is compiled in parts.
_MAX_CAPTURES = 5


def compile_module(module: nn.Module, strict: bool) -> None:
    module._compiled_call_impl = CompiledModule(module, module._call_impl, strict)
    if _is_container(module) or _drives_training(module):
        _compile_parts(list(_parts(module)), strict)


def _compile_parts(parts: list[nn.Module], strict: bool) -> None:
    for part in parts:
        if part._compiled_call_impl is None:
            compile_module(part, strict)


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _drives_training(module: nn.Module) -> bool:
    """Lightning calls such a module's other methods, and those call its layers."""
    return hasattr(type(module), "training_step")


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The nearest layers that can be called, and have parameters."""
    for child in module.children():
        if _is_container(child):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _blocks(module: nn.Module) -> list[nn.Module]:
    """A single operator gains too little to be compiled by itself."""
    return [part for part in _parts(module) if next(part.children(), None) is not None]


def _is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _is_in_function() -> bool:
    """Whether a custom autograd function is making the call, as the reentrant `checkpoint` does."""
    return not (_private.is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _is_training() -> bool:
    return torch.is_grad_enabled() or _is_in_function()


def _may_be_repeated() -> bool:
    """Whether `checkpoint` may make this call twice. Both must save the same, and draw the same masks."""
    return bool(
        _is_in_function() or _private.saved_tensor_hooks(True) or _private.current_graph_task_id() != -1
    )


def _shapes_in(objects: list[Any]) -> list[torch.Size]:
    return [x.shape for x in Flattened(objects, opens=lambda value: not callable(value)).tensors]


class CompiledModule(Compiled):
    """Stands for the module's `_call_impl`."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], strict: bool) -> None:
        super().__init__(function, module, strict)
        self._module, self._cache.looks_ahead, self._cache.is_interleaved = module, True, True
        self._skipper = Skipper(giving_edits(function), self._cache)
        self._call_impl = type(module)._call_impl
        # The module's class when it was last called. Sharding gives it another.
        self._kind: type | None = None
        self._forward: CompiledModule | None = None
        self._may_be_repeated = False
        # Each of these is by whether the call trains. The last has why it is compiled in parts, if it is.
        self._calls, self._captures = Counter[bool](), Counter[bool]()
        self._divided: dict[bool, str] = {}
        # For the classes of some arguments, whether a call changes the sizes of the tensors in them.
        self._grows: dict[tuple[type, ...], bool] = {}

    def __reduce__(self) -> Any:
        """A copy of the module is not compiled, even if its class copies all attributes."""
        return type(None), ()

    def _follow_patch(self) -> None:
        """A tool may replace the class's `_call_impl` at any time."""
        module = self._module
        if (now := type(module)._call_impl) is self._call_impl or module._compiled_call_impl is not self:
            return
        if (now := unpatched(now)) is not self._call_impl:
            self._call_impl, self.__wrapped__ = now, MethodType(now, module)
            self._skipper = Skipper(giving_edits(self.__wrapped__), self._cache)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling():
            self._follow_patch()
        return super()._inline(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._follow_patch()
        module, cache, trains = self._module, self._cache, _is_training()
        if type(module) is not self._kind:
            self._inspect()
        if self._forward:
            return self._call_sharded(self._forward, args, kwargs)
        if not self._rehearsal:
            # Among several processes, Lightning has put the whole step there.
            if "forward" in vars(module) and _drives_training(module):
                return self.__wrapped__(*args, **kwargs)
            if why := self._divided.get(trains):
                cache.begin_call()
                return self._decline(why, args, kwargs)
            self._may_be_repeated |= _may_be_repeated()
            self._rest *= not self._may_be_repeated
            if not (trains or cache.strict or self._may_be_repeated):
                objects = [x for x in Flattened((args, kwargs)).kept if not callable(x)]
                if objects and self._grows.get(tuple(map(type, objects)), True):
                    return self._try_state(objects, args, kwargs)
        wrapper = _private.get_active_ddp_module()
        cache.bucket_bytes = wrapper.bucket_bytes_cap if wrapper else None
        captures = cache.captures
        self._calls[trains] += 1
        result = super()._call(args, kwargs)
        if cache.captures != captures and not self._rehearsal:
            self._captures[trains] += 1
            if self._captures[trains] >= _MAX_CAPTURES and self._mostly_compiles(trains):
                self._divide(trains, "most calls need a capture")
        return result.applied(args) if type(result) is Edit else result

    def _inspect(self) -> None:
        """PyTorch must see the hooks that exchange parameters and gradients."""
        module, strict, self._kind = self._module, self._cache.strict, type(self._module)
        is_wrapper = isinstance(module, DistributedDataParallel)
        if is_wrapper or any(_is_sharded(x) for x in module.modules() if x is not module):
            self._divided = dict.fromkeys((False, True), "the exchange among processes")
            _compile_parts([x for x in _parts(module) if is_wrapper or _is_sharded(x)], strict)
            _compile_parts(_blocks(module), strict)
        elif _is_sharded(module):
            self._forward = CompiledModule(module, module.forward, strict)
            self._forward._kind = self._kind

    def _call_sharded(self, forward: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The hooks run in PyTorch, around a compiled `forward`."""
        attributes = vars(self._module)
        own, attributes["forward"] = attributes.get("forward"), forward
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            attributes.update(forward=own) if own else attributes.pop("forward")

    def _try_state(self, objects: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A cache of keys and values would need another program for each token that is generated."""
        kinds = tuple(map(type, objects))
        self._cache.begin_call()
        if kinds in self._grows:
            return self._decline(f"a call with a {kinds[0].__name__}, which grows", args, kwargs)
        before, result = _shapes_in(objects), self.__wrapped__(*args, **kwargs)
        self._grows[kinds] = _shapes_in(objects) != before
        return result

    def _why_declined(self, family: Family | None) -> str:
        trains = _is_training()
        is_due = family and family.symbolic_failures and self._mostly_compiles(trains, 1)
        return self._divide(trains, "each shape needs a capture") if is_due else ""

    def _mostly_compiles(self, trains: bool, coming: int = 0) -> bool:
        return 2 * (self._captures[trains] + coming) > self._calls[trains]

    def _divide(self, trains: bool, why: str) -> str:
        """Gives what runs in PyTorch from now on, if anything does."""
        # A call that has run in PyTorch may still have checkpoints to repeat, with its layers as they were.
        may_differ = self._may_be_repeated or self._cache.last_unpaid >= 0
        if self._cache.strict or may_differ or not (blocks := _blocks(self._module)):
            return ""
        _compile_parts(blocks, strict=False)
        why += f" ({self._skipper.reason})" * bool(self._skipper.reason)
        return self._divided.setdefault(trains, f"the code around its blocks, as {why}")
