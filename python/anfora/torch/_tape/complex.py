"""Records an operator on complex tensors as operators on their real and imaginary parts.

The compiler never sees a complex tensor. A decomposition holds a fake one that only has the right shape.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from anfora.torch._tape import fourier
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.fourier import Parts
from anfora.torch._tape.operators import aten, operator_of

if TYPE_CHECKING:
    from anfora.torch._tape.lowering import Lowering

_MAKERS = {"complex", "polar", "view_as_complex", "_fft_r2c"}

# These treat the two parts alike, and keep them apart. Their data are the arguments with these names.
_DATA = {"self", "other", "tensors", "src", "value", "fill_value"}
_LINEAR = """
    add add_ sub sub_ rsub neg sum mean cumsum clone copy_ zero_ fill_ full zeros empty zeros_like empty_like
    new_zeros new_empty cat stack flip roll repeat constant_pad_nd index index_select gather where masked_fill
    alias detach t transpose permute movedim expand squeeze unsqueeze select slice narrow diagonal
    split split_with_sizes chunk unbind _to_copy
"""
# Whether these give a view depends on strides, and the parts have others than the whole.
_MAYBE_VIEWS = "reshape view _unsafe_view flatten unflatten contiguous"
_VIEWS_IN_PLACE = "t_ transpose_ squeeze_ unsqueeze_"
_BILINEAR = "mul mm bmm mv dot matmul"


class Unsupported(Exception):
    """What the compiler has no form of."""


def involves_complex(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return func.overloadpacket.__name__ in _MAKERS or _is_complex(args) or _is_complex(list(kwargs.values()))


def _is_complex(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_complex()
    if isinstance(value, tuple | list):
        return any(map(_is_complex, value))
    return value.is_complex if isinstance(value, torch.dtype) else isinstance(value, complex)


def _product(multiply: Callable[[Any, Any], Tensor], a: tuple[Any, Any], b: tuple[Any, Any]) -> Parts:
    """A real factor has no imaginary part, which keeps an infinity in the other from making NaN."""
    if a[1] is None or b[1] is None:
        return multiply(a[0], b[0]), multiply(a[0], b[1]) if a[1] is None else multiply(a[1], b[0])
    return multiply(a[0], b[0]) - multiply(a[1], b[1]), multiply(a[0], b[1]) + multiply(a[1], b[0])


def _magnitude(re: Tensor, im: Tensor) -> Tensor:
    """Like the angle, it has no gradient at zero. The scale keeps the squares in range."""
    scale = torch.maximum(re.abs(), im.abs()).detach()
    scale = torch.where((scale > 0) & scale.isfinite(), scale, 1.0)
    norm: Tensor = torch.linalg.vector_norm(torch.stack([re / scale, im / scale]), dim=0)
    return norm * scale


def _angle(re: Tensor, im: Tensor) -> Tensor:
    is_zero = (re == 0) & (im == 0)
    moving = torch.atan2(im, torch.where(is_zero, 1.0, re))
    return torch.where(is_zero, torch.atan2(im, re).detach(), moving)


def _reciprocal(re: Any, im: Any) -> tuple[Any, Any]:
    if not isinstance(re, Tensor):
        inverse = 1 / complex(re, im)
        return inverse.real, inverse.imag
    size = _magnitude(re, im)
    return re / size / size, -im / size / size


class ComplexNumbers:
    def __init__(self, lowering: "Lowering") -> None:
        self._lowering = lowering
        # By `id`. The fake tensor is kept, so that its `id` is not reused.
        self._parts: dict[int, tuple[Tensor, Parts]] = {}

    def adopt(self, z: Tensor, pair: Tensor) -> None:
        self._parts[id(z)] = z, (pair[..., 0], pair[..., 1])

    def parts(self, z: Tensor) -> Parts:
        if id(z) not in self._parts:
            raise Unsupported("a complex constant")
        return self._parts[id(z)][1]

    def pair(self, x: Tensor) -> Tensor:
        """With a last axis for the two parts, if it is complex."""
        return torch.stack(self.parts(x), -1) if x.is_complex() else x

    def _split(self, value: Any) -> tuple[Any, Any]:
        """Anything real has no second part."""
        if isinstance(value, Tensor) and value.is_complex():
            return self.parts(value)
        return (value.real, value.imag) if isinstance(value, complex) else (value, None)

    def _joined(self, re: Tensor, im: Tensor) -> Tensor:
        with self._lowering.paused():
            z = torch.empty(re.shape, dtype=re.dtype.to_complex(), device=re.device)
        self._parts[id(z)] = z, (re, im)
        return z

    def _copied(self, source: Any, result: Any) -> Any:
        """Where PyTorch and the parts may differ on what shares memory, a write could go astray."""
        for tensor in tensors_in([source, result]):
            parts = (part for part in self._split(tensor) if part is not None)
            self._lowering.read_only.update(part.untyped_storage()._cdata for part in parts)
        return result

    def call(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives `NotImplemented` for an operator that has no rule here."""
        name = func.overloadpacket.__name__
        named = dict(zip((key for key, _ in operator_of(func).defaults), args, strict=False)) | kwargs
        takes_number = isinstance(named.get("alpha"), complex) or named.get("rounding_mode")
        if (
            "out" in named
            or takes_number
            or (name == "linalg_vector_norm" and named.get("dtype"))
            or func is aten.view.dtype
        ):
            return NotImplemented
        if name in _LINEAR.split():
            return self._part_by_part(func, named)
        if name in _VIEWS_IN_PLACE.split():
            view = getattr(aten, name[:-1])
            re, im = (view(x, *args[1:]) for x in self.parts(args[0]))
            self._parts[id(args[0])] = args[0], (re, im)
            with self._lowering.paused():
                return func(*args)
        if name in _MAYBE_VIEWS.split():
            same = aten.reshape.default if name.endswith("view") else func
            return self._copied(
                args[0], self._joined(*(same(x, *args[1:], **kwargs) for x in self.parts(args[0])))
            )
        if name in _BILINEAR.split():
            multiply = torch.mul if name == "mul" else func
            return self._joined(*_product(multiply, self._split(args[0]), self._split(args[1])))
        if name in ("mul_", "div_"):
            return args[0].copy_(args[0] * args[1] if name == "mul_" else args[0] / args[1])
        return self._special(name, args)

    def _part_by_part(self, func: OpOverload, named: dict[str, Any]) -> Any:
        def part(which: int, key: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return value.to_real()
            if key not in _DATA:
                return value
            if isinstance(value, tuple | list):
                return [part(which, key, item) for item in value]
            if (own := self._split(value)[which]) is not None:
                return own
            return torch.zeros_like(value) if isinstance(value, Tensor) else 0

        def result(which: int) -> Any:
            positional = [argument.name for argument in func._schema.arguments if not argument.kwarg_only]
            given = {key: part(which, key, value) for key, value in named.items()}
            return func(*[given.pop(key) for key in positional if key in given], **given)

        if operator_of(func).writes:
            is_complex = named["self"].is_complex()
            if not is_complex and func is not aten.copy_.default:
                return NotImplemented
            for which in range(1 + is_complex):
                result(which)
            return named["self"]
        if (dtype := named.get("dtype")) and not dtype.is_complex:
            return result(0) if dtype.is_floating_point else NotImplemented
        re, im = result(0), iter(tensors_in(result(1)))
        return tree_map_only(Tensor, lambda re: self._joined(re, next(im)), re)

    def _special(self, name: str, args: Sequence[Any]) -> Any:
        first = args[0] if args else None
        match name:
            case "complex":
                return self._joined(*(x.clone() for x in torch.broadcast_tensors(*args)))
            case "polar":
                return self._joined(args[0] * args[1].cos(), args[0] * args[1].sin())
            case "view_as_complex":
                return self._joined(args[0][..., 0], args[0][..., 1])
            case "_fft_r2c":
                return self._joined(*fourier.of_real(*args))
            case "div":
                (a, b), (c, d) = self._split(first), self._split(args[1])
                return self._joined(
                    *((a / c, b / c) if d is None else _product(torch.mul, (a, b), _reciprocal(c, d)))
                )
        if not (isinstance(first, Tensor) and first.is_complex()):
            return NotImplemented
        re, im = self.parts(first)
        match name:
            case "real" | "imag":
                return aten.alias(re if name == "real" else im)
            case "view_as_real":
                return self._copied(first, torch.stack([re, im], -1))
            case "conj" | "_conj":
                return self._copied(first, self._joined(re.clone(), -im))
            case "conj_physical" | "_conj_physical":
                return self._joined(re.clone(), -im)
            case "resolve_conj" | "resolve_neg":
                return first
            case "abs":
                return _magnitude(re, im)
            case "linalg_vector_norm":
                return aten.linalg_vector_norm(_magnitude(re, im), *args[1:])
            case "angle":
                return _angle(re, im)
            case "exp":
                return self._joined(re.exp() * im.cos(), re.exp() * im.sin())
            case "reciprocal":
                return self._joined(*_reciprocal(re, im))
            case "_fft_c2c":
                return self._joined(*(x.clone() for x in fourier.of_complex((re, im), *args[1:])))
            case "_fft_c2r":
                return fourier.to_real((re, im), *args[1:])
        return NotImplemented
