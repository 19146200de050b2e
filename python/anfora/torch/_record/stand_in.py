"""A tensor that has no values yet. It becomes an ordinary one, as the same object, when it gets them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._run.unread import Unread
from anfora.torch._tape.call import tensors_in

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder


class StandIn(Tensor):
    """PyTorch's own code hides its calls from the function mode, so autograd's flags are answered here."""

    _slot: int
    _owner: "Recorder | None" = None
    _gradient: Tensor | None = None
    # C++ may still hold the tensor that a stand-in was. That leftover leads here.
    _value: Tensor | None = None

    __torch_function__ = _private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only where no recording is active, as on another thread."""
        with _private.RestorePythonTLSSnapshot():
            operands = tensors_in([args, list((kwargs or {}).values())])
            is_tracked = any(x.requires_grad for x in operands if not isinstance(x, StandIn))
            values = [real(x) for x in operands if isinstance(x, StandIn)]
            if is_tracked and torch.is_grad_enabled() and any(x.requires_grad for x in values):
                raise Error(f"{func} needs the gradient of a tensor that a compiled call is still making")
            args, kwargs = _private.tree_map_only(StandIn, real, (args, kwargs or {}))
            return func(*args, **kwargs)

    @property
    def requires_grad(self) -> bool:
        return self._owner.standing(self._slot)[0] if self._owner else real(self).requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if self._owner:
            return self._owner.set_requires_grad(self, requires_grad)
        return real(self).requires_grad_(requires_grad)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self._owner.standing(self._slot)[1] if self._owner else real(self).is_leaf

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        return None if self.is_leaf else _GradFn(self)

    @property
    def grad(self) -> Tensor | None:
        return self._owner.grad_of(self) if self._owner else real(self).grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self._owner:
            self._owner.set_grad(self, value)
        else:
            real(self).grad = value

    def _number(self) -> Any:
        """PyTorch asks for these where it has switched dispatch modes off."""
        return self._owner.read(self) if self._owner else real(self).item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        if self.is_floating_point() or self.is_complex() or self.numel() != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self._number())


def _on_values(name: str) -> Any:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        if owner := self._owner:
            if "stor" in name or name in ("data_ptr", "is_set_to", "_is_view"):
                owner.flush_memory_of(self)
            result = owner.with_values(lambda: getattr(real(self), name)(*args, **kwargs))
            owner.pending.numpy_views.note(result)
            return result
        return getattr(real(self), name)(*args, **kwargs)

    return method


# These reach a tensor's memory or autograd's graph with no operator.
NEED_VALUES: tuple[str, ...] = (
    "numpy", "tolist", "data_ptr", "untyped_storage", "storage", "_typed_storage", "storage_offset",
    "share_memory_", "is_shared", "is_set_to", "apply_", "map_", "map2_", "as_subclass", "_is_view",
    "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__array__", "__dlpack__",
    "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "__setstate__",
)  # fmt: skip
for _name in NEED_VALUES:
    setattr(StandIn, _name, _on_values(_name))


class _GradFn:
    """Most code asks only whether there is one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(real(self._tensor).grad_fn, name)

    def __repr__(self) -> str:
        return repr(real(self._tensor).grad_fn)


def real(tensor: Tensor) -> Tensor:
    if isinstance(tensor, StandIn) and tensor._owner:
        tensor._owner.flush()
    return tensor._value if isinstance(tensor, StandIn) and tensor._value is not None else tensor


def become(stand_in: Any, value: Any) -> Tensor:
    """Takes the place of `value`, which nobody else may hold."""
    if value is not stand_in:
        _private.swap_tensor_impl(stand_in, value)
    if isinstance(stand_in, StandIn):
        attributes = vars(stand_in)
        del attributes["_slot"], attributes["_owner"]
        kind = nn.Parameter if attributes.pop("_is_param", False) else Tensor
        if isinstance(value, Unread):
            kind = Unread
            attributes.update(vars(value))
            vars(value).clear()
        object.__dict__["__class__"].__set__(stand_in, kind)
        value.__class__, value._value = StandIn, stand_in
    return stand_in  # type: ignore[no-any-return]


class Values(dict[int, Any]):
    """The tensor in each slot. A stand-in becomes real as soon as its slot is filled."""

    def __init__(self, borrowed: dict[int, Tensor], stand_ins: dict[int, StandIn]) -> None:
        super().__init__(borrowed)
        self._stand_ins = stand_ins

    def __setitem__(self, slot: int, value: Tensor | None) -> None:
        stand_in = self._stand_ins.get(slot)
        super().__setitem__(slot, value if stand_in is None else become(stand_in, value))
