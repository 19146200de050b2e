"""What a recording needs to know of PyTorch's operators, whatever their arguments."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anfora._native import supports_aten
from anfora.torch import _private
from anfora.torch._tape.decompositions import DECOMPOSITIONS
from anfora.torch._tape.results import FAKES

aten = torch.ops.aten

# An operator's parts are found once. The Python of a user's own could give others at the next call.
_PYTORCHS = ("aten", "prims", "torchao", "quantized_decomposed")
# PyTorch's decomposition of these gives other results than the operator does.
_NOT_DECOMPOSED = (aten._scaled_dot_product_flash_attention_for_cpu.default,)

# The numbers that these take decide the shapes of their results.
_SIZED_BY_NUMBERS = ("range", "upsample", "linspace", "logspace")

# PyTorch's gradients of these need no tensor, so any number of backward passes may go through them.
_LINEAR = {
    "add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack", "clone", "to", "_to_copy", "copy", "fill",
    "zero", "flip", "roll", "repeat", "constant_pad_nd", "reshape", "flatten", "contiguous", "type_as",
}  # fmt: skip


# PyTorch's gradients of these need their operands, and not their results.
_BILINEAR = {"mul", "linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d", "clamp", "abs"}


# PyTorch's gradients of these are known to read their results.
READ_RESULTS = {
    "sigmoid", "tanh", "relu", "softmax", "_softmax", "log_softmax", "_log_softmax", "exp", "expm1", "exp2",
    "sqrt", "rsqrt", "reciprocal", "tan", "logsumexp", "amax", "amin", "prod", "cumprod", "std",
    "linalg_vector_norm",
}  # fmt: skip


# With the element-wise operators, these are the same for 0 or 1 elements along an axis as for more.
_FOR_ANY_SIZE = _LINEAR | {
    "_assert_async", "addmm", "alias", "all", "any", "arange", "argsort", "binary_cross_entropy_with_logits",
    "bmm", "chunk", "cross_entropy_loss", "cumsum", "detach", "dropout", "embedding", "expand", "expand_as",
    "full", "full_like", "gather", "gelu", "index", "index_add", "index_put", "index_select", "l1_loss",
    "layer_norm", "linear", "log_softmax", "masked_fill", "matmul", "mm", "movedim", "mse_loss", "new_full",
    "new_ones", "new_zeros", "nll_loss_nd", "nonzero_static", "numpy_T", "ones", "ones_like", "permute",
    "relu", "repeat_interleave", "scatter", "scatter_add", "scatter_reduce", "select", "slice",
    "smooth_l1_loss", "softmax", "sort", "split", "split_with_sizes", "t", "transpose", "unbind", "unsqueeze",
    "view", "view_as", "where", "zeros", "zeros_like",
}  # fmt: skip


@torch.inference_mode(False)
def _gives_ties_to_first(name: str) -> bool:
    x = torch.zeros((), device="cpu", requires_grad=True)
    return bool(getattr(torch, name)(x, x.detach()).grad_fn(torch.ones_like(x))[0] == 1)


# `crates/aten/src/ops/bounds.rs` says why.
_FIRST_WINS = set(filter(_gives_ties_to_first, ["clamp", "clip", "clamp_min", "clamp_max", "fmax", "fmin"]))


def has_complex(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether any argument is a complex tensor, number or type."""

    def is_complex(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(is_complex, value))
        if isinstance(value, Tensor):
            return value.is_complex()
        return value.is_complex if isinstance(value, torch.dtype) else isinstance(value, complex)

    return is_complex([args, list(kwargs.values())])


class Lifts(enum.Enum):
    """Which Python numbers an argument may take from run to run, as an input of the program."""

    ANY = enum.auto()
    # Zero often turns a feature off, as it does dropout.
    OTHER_REALS = enum.auto()


class Operator:
    """One of PyTorch's, or one of the recorder's own."""

    overload: Any = None
    base_name = ""
    # Whether the compiler has it for real arguments, and for complex ones.
    is_supported = is_supported_on_complex = True
    # Whether PyTorch itself runs it as other operators.
    is_composite = False
    writes = detaches = is_random = False
    # Whether its result has a version counter of its own, as `tensor.data` has.
    has_own_version = False
    # How many of its first operands a gradient may reach, if not all.
    data_operands: int | None = None
    # Whether it sums over ranks. Its first two numbers are then this rank's share.
    is_collective = False
    # Whether what it does for a symbolic size holds if that turns out to be 0 or 1.
    takes_any_size = True
    # Whether its numbers are inputs of the program even before they have been seen to change.
    always_varies = False

    def __init__(self, name: str) -> None:
        self.name = name
        # Each argument's name and default, and what it lifts.
        self.defaults: list[tuple[str, Any]] = []
        self.lifts: list[Lifts | None] = []
        self.positions: dict[str, int] = {}
        # The defaults up to the last float. PyTorch leaves out an argument that passes through its own.
        self.padding: list[Any] = []

    def __str__(self) -> str:
        return str(self.overload or self.name)

    @property
    def saves_result(self) -> bool:
        return self.base_name not in _BILINEAR

    def saves(self, operands: int) -> bool:
        return self.base_name not in _LINEAR and not (self.base_name in ("mul", "div") and operands == 1)

    def takes(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the compiler has it for these arguments."""
        return self.is_supported_on_complex if has_complex(args, kwargs) else self.is_supported

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        """Makes the results, as fake tensors."""
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the simpler operators in which this one is written, or gives `NotImplemented`."""
        return NotImplemented

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        """In the schema's order, with defaults filled in."""
        given = enumerate(self.defaults)
        return [
            (name, args[at] if at < len(args) else kwargs.get(name, unset)) for at, (name, unset) in given
        ]


class Aten(Operator):
    def __init__(self, overload: _private.OpOverload) -> None:
        name, base = overload.__name__, overload.overloadpacket.__name__
        super().__init__(name if overload.namespace == "aten" else f"{overload.namespace}.{name}")
        self.overload, self.base_name = overload, base.removesuffix("_")
        self.is_supported = supports_aten(self.name, False)
        self.is_supported_on_complex = supports_aten(self.name, True)
        self.is_composite = (
            overload.namespace == "aten" and _private.has_kernel(overload.name(), "CompositeImplicitAutograd")
            if _private.has_any_kernel(overload.name())
            else False
        )
        self.writes = overload._schema.is_mutable
        self.changes_view = torch.Tag.inplace_view in overload.tags
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.takes_any_size = torch.Tag.pointwise in overload.tags or self.base_name in _FOR_ANY_SIZE
        self.detaches = self.base_name == "detach" or base.startswith("new_") or base.endswith("_like")
        # `to` and `*_as` read only the type or shape of their other tensors.
        self.data_operands = 1 if base == "to" or base.endswith("_as") else None
        can_lift = self.is_supported and not any(word in base for word in _SIZED_BY_NUMBERS)
        for argument in overload._schema.arguments:
            self.defaults.append((argument.name, argument.default_value))
            kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
            lifts = {"number": Lifts.ANY, "Tensor": Lifts.ANY, "float": Lifts.OTHER_REALS}.get(kind)
            self.lifts.append(lifts if can_lift else None)
        positional = [x.default_value for x in overload._schema.arguments if not x.kwarg_only]
        reals = [at for at, x in enumerate(positional) if type(x) is float and self.lifts[at]]
        self.padding = positional[: max(reals, default=-1) + 1]
        self.positions = {name: at for at, (name, _) in enumerate(self.defaults)}
        self.defaults += [("first_wins", True)] if self.base_name in _FIRST_WINS else []

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        return FAKES.get(self.overload, self.overload)(*args, **kwargs)

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        overload = self.overload
        if overload.namespace not in _PYTORCHS:
            return NotImplemented
        if has_complex(args, kwargs):
            # Only composites: PyTorch's other decompositions take a complex tensor for a number.
            return overload.decompose(*args, **kwargs)
        result = DECOMPOSITIONS[overload](*args, **kwargs) if overload in DECOMPOSITIONS else NotImplemented
        if result is NotImplemented:
            result = overload.decompose(*args, **kwargs)
        if (
            result is NotImplemented
            and overload in _private.decomposition_table
            and overload not in _NOT_DECOMPOSED
        ):
            return _private.decomposition_table[overload](*args, **kwargs)
        return result


operator_of = functools.cache(Aten)


class Intrinsic(Operator):
    """One that takes any count of tensors and numbers. `crates/anfora/src/engine/intrinsic.rs` has most."""

    detaches = always_varies = True

    def __init__(
        self, name: str, results: Callable[..., Any], writes: bool = False, eager: Any = None
    ) -> None:
        """Without an `eager` form, it is always compiled."""
        super().__init__(name)
        self._results, self.writes, self.overload = results, writes, eager
        self.lifts = [Lifts.ANY]

    def __str__(self) -> str:
        return self.name

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        return self._results(*args[0])

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        return [("", value) for value in args[0]]


# Given a scalar, a symbol and a bound, it makes the symbol that scalar's value.
LENGTH = Intrinsic("anfora.length", lambda *_: None)
DATA = Aten(aten.detach.default)
DATA.has_own_version = True
# Makes the tensor that `torch.func.grad` hands to its function.
ARGUMENT = Aten(aten.alias.default)
