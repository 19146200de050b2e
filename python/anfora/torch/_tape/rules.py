"""What an operator does to tensors of given shapes and types. Each case is worked out once."""

import contextlib
import enum
import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anfora._native import Error
from anfora.torch import _private
from anfora.torch._tape.call import fill, tensors_in
from anfora.torch._tape.decompositions import DECOMPOSITIONS
from anfora.torch._tape.encoding import Encoder
from anfora.torch._tape.lowering import Fragment, Lifted, Lowering, Unsupported, storage_of
from anfora.torch._tape.meta import STORED_AS, Meta, hint
from anfora.torch._tape.operators import Operator, aten, has_complex
from anfora.torch._tape.sizes import Size, Sizes

_READS_VALUES = (_private.DataDependentOutputException, _private.DynamicOutputShapeException)
_MAX_RULES = 20_000
_CONJUGATES = ("conj", "_conj", "mH", "matrix_H", "adjoint")


class Made(enum.Enum):
    FRESH = enum.auto()
    VIEW = enum.auto()
    # The result is the operand itself.
    SAME = enum.auto()


class Output(NamedTuple):
    meta: Meta
    made: Made
    operand: int


class Refusal(NamedTuple):
    """Why only PyTorch can run a call."""

    what: str
    # Whether it is for want of a tensor's values.
    reads_values: bool = False
    # Whether PyTorch may well refuse the arguments too.
    is_suspect: bool = False


class Rule:
    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.operand_count = 0
        self.outputs: list[Output] = []
        self.fragment = Fragment()
        # The operands that it writes, and those that are only added to its result.
        self.writes: list[int] = []
        self.is_bias: list[int] = []
        # Whether it takes a random key.
        self.is_keyed = False
        # Whether it makes a conjugate view. A `Meta` lacks that flag, so later copies would pass for views.
        self.conjugates = False
        self.is_decomposed = False
        # Which of its numbers the compiler takes only as constants.
        self.pins: list[int] = []
        # The result, with `Tensor` in place of each.
        self.result: Any = None

    def filled(
        self, tensors: Sequence[Any], numbers: Sequence[Any], size: Any = Size.symbolic
    ) -> tuple[Any, Any]:
        """The arguments for a call of the operator."""
        fillers = iter(tensors).__next__, iter(numbers).__next__, size
        return fill(self.args, *fillers), {name: fill(value, *fillers) for name, value in self.kwargs}

    def packed(self, tensors: list[Tensor]) -> Any:
        if self.result is Tensor:
            return tensors[0]
        if not tensors:
            return self.result
        remaining = iter(tensors)
        return type(self.result)([next(remaining) if item is Tensor else item for item in self.result])


class Rules:
    """A cache of rules. One instance, for static sizes, serves the whole process."""

    def __init__(self, sizes: Sizes | None = None) -> None:
        self._sizes = sizes
        self._mode = _private.FakeTensorMode(
            shape_env=sizes.environment if sizes else None, allow_fallback_kernels=False
        )
        self._lock = threading.RLock()
        self._known: dict[Any, Rule | Refusal] = {}

    def find(
        self, operator: Operator, args: tuple[Any, ...], kwargs: tuple[Any, ...], grad: bool,
        metas: list[Meta], numbers: Sequence[Any],
    ) -> Rule | Refusal:  # fmt: skip
        """It must be called with no mode active."""
        described = [Size.frozen(meta) for meta in metas] if self._sizes else metas
        # A slice's length follows from its numbers.
        length = numbers[1] - numbers[0] if operator.base_name == "slice" and numbers else None
        key = operator, args, kwargs, grad, tuple(described), length, torch.get_default_dtype()
        if (known := self._known.get(key)) is None:
            if len(self._known) == _MAX_RULES:
                self._known.clear()
            known = self._known[key] = self._make(Rule(operator, args, kwargs), grad, metas, numbers)
        return known

    def result_of(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Meta:
        with self._lock, self._mode, _private.enable_python_dispatcher():
            fakes = [Meta.of(x).densely().empty() if isinstance(x, Tensor) else x for x in args]
            return Meta.of(operator.fake(*fakes, **kwargs))

    def _make(self, rule: Rule, grad: bool, metas: list[Meta], numbers: Sequence[Any]) -> Rule | Refusal:
        log = logging.getLogger(_private.FakeTensor.__module__)
        with (
            self._lock,
            self._mode,
            _private.enable_python_dispatcher() if self._sizes else contextlib.nullcontext(),
            _private.BelowAutograd(),
            torch.set_grad_enabled(grad),
        ):
            # It would log the errors that it raises.
            was_disabled, log.disabled = log.disabled, True
            try:
                self._work_out(rule, metas, numbers)
            except _READS_VALUES:
                return Refusal(str(rule.operator), reads_values=True)
            except (Unsupported, Error) as why:
                return Refusal(why.args[0].replace(" is not supported", "").removeprefix(": "))
            except Exception:
                return Refusal(f"{rule.operator} with these arguments", is_suspect=True)
            finally:
                log.disabled = was_disabled
        return rule

    def _work_out(self, rule: Rule, metas: list[Meta], numbers: Sequence[Any]) -> None:
        operator, operands = rule.operator, [meta.empty() for meta in metas]
        rule.operand_count = len(operands)
        args, kwargs = rule.filled(operands, numbers)
        if self._sizes and not operator.takes_any_size:
            self._sizes.require_several([size for meta in metas for size in meta.shape])
        result = operator.fake(*args, **kwargs)
        outputs = tensors_in(result)
        if any(Meta.of(x) != meta for x, meta in zip(operands, metas, strict=True)):
            raise Unsupported(f"{operator}, which resizes a tensor,")
        rule.outputs = [_classify(y, operands) for y in outputs]
        if isinstance(result, tuple | list):
            rule.result = type(result)([Tensor if isinstance(y, Tensor) else y for y in result])
        else:
            rule.result = Tensor if outputs else result
        if not all(
            meta.device.type in ("cpu", "cuda") and meta.dtype in STORED_AS for meta, *_ in rule.outputs
        ):
            raise Unsupported(f"{operator} to this type or device")
        biases = [value for name, value in operator.arguments(args, kwargs) if name == "bias"]
        rule.is_bias = [at for at, x in enumerate(operands) if any(x is bias for bias in biases)]
        is_complex = has_complex(args, kwargs)
        is_view = any(output.made is Made.VIEW for output in rule.outputs)
        rule.conjugates = is_complex and is_view and operator.base_name in _CONJUGATES
        if operator.takes(args, kwargs) and operator.overload is not aten.as_strided.default:
            try:
                return self._try(rule, _direct(rule, operands, outputs), numbers)
            except Error:
                if operator.overload not in DECOMPOSITIONS:
                    raise
        if numbers:
            raise Unsupported(FIXES_NUMBERS)
        rule.is_decomposed = not is_complex
        return self._try(rule, _decomposed(rule, operands), numbers)

    def _try(self, rule: Rule, fragment: Fragment, numbers: Sequence[Any]) -> None:
        """Has the compiler import the fragment alone, so that a refusal is of this call and no other."""
        rule.fragment = fragment
        model = Encoder(self._sizes).alone(rule, numbers)
        rule.is_keyed, rule.writes = model.takes_key, model.written_inputs
        if not rule.operator.always_varies and any(isinstance(number, float) for number in numbers):
            encoder = Encoder(self._sizes)
            rule.pins = [encoder.taken[at] for at in encoder.alone(rule, numbers, varies=True).pinned]


# A refusal that asks for the call again, with its Python numbers as constants and not as inputs.
FIXES_NUMBERS = "numbers"


def _classify(output: Tensor, operands: list[Tensor]) -> Output:
    if output.layout != torch.strided or output.is_nested:
        raise Unsupported(f"a tensor of layout {output.layout}")
    meta = Meta.of(output)
    for made, is_related in (
        (Made.SAME, lambda x: x is output),
        (Made.VIEW, lambda x: storage_of(x) == storage_of(output)),
    ):
        for at in itertools.compress(itertools.count(), map(is_related, operands)):
            return Output(meta, made, at)
    return Output(meta if not meta.overlaps else meta.densely(), Made.FRESH, 0)


def _direct(rule: Rule, operands: list[Tensor], outputs: list[Tensor]) -> Fragment:
    lowering = Lowering()
    for x in operands:
        lowering.define(x)
    args, kwargs = rule.filled(operands, map(Lifted, itertools.count()))  # type: ignore[arg-type]
    if outputs or rule.result is None:
        lowering.record(
            rule.operator, lowering.encode(rule.operator.arguments(args, kwargs)), operands, outputs
        )
    lowering.fragment.results = list(map(lowering.number, outputs))
    return lowering.fragment


def _decomposed(rule: Rule, operands: list[Tensor]) -> Fragment:
    lowering, operator = Lowering(), rule.operator
    for x in operands:
        lowering.define(x)
    args, kwargs = rule.filled(operands, ())
    with lowering:
        if operator.overload is aten.as_strided.default:
            results = tensors_in(operator.overload(*args, **kwargs))
        else:
            with lowering.paused():
                results = tensors_in(lowering.decompose(operator, args, kwargs))
        for y, (meta, made, operand) in zip(results, rule.outputs, strict=True):
            if made is not Made.SAME and list(map(hint, y.shape)) != list(map(hint, meta.shape)):
                raise Unsupported(str(operator))
            if made is Made.VIEW and storage_of(y) != storage_of(operands[operand]):
                raise Unsupported(f"{operator} as a view")
            own = (
                operands[operand] if made is Made.SAME else aten.alias(y) if made is Made.VIEW else y.clone()
            )
            lowering.fragment.results.append(lowering.number(own))
    return lowering.fragment


STATIC = Rules()
