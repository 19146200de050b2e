"""Random tensors come from PyTorch's own generators, and so are the ones that eager code gets.

Only dropout's masks, which are as large as activations, are drawn inside the program.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.actions import Draw
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.call import tensors_in
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.operators import Aten
from anfora.torch._tape.sizes import Size

_FILLS = ("rand_like", "randn_like", "randint_like", "uniform_", "normal_", "random_", "bernoulli_",
          "exponential_", "cauchy_", "log_normal_", "geometric_")  # fmt: skip
_MASKED = ("dropout", "attention", "lstm", "gru", "rnn_")


def draws_masks(operator: Aten) -> bool:
    return operator.is_random and any(word in operator.name for word in _MASKED)


def draw(recorder: Recorder, operator: Aten, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Needs the recording active. Gives `NotImplemented` for an operator that needs its operands' values."""
    name = operator.overload.overloadpacket.__name__
    count = len(tensors_in([*args, *kwargs.values()]))
    if count == 0 or (count == 1 and (name in _FILLS or operator.name == "bernoulli.p")):
        drawn = _drawn(recorder, operator, args, kwargs)
        return args[0].copy_(drawn) if operator.writes else drawn.clone()
    generator = kwargs.get("generator")
    match operator.name:
        case "bernoulli.default" | "bernoulli_.Tensor":
            chance = args[-1].detach()
            _private.assert_async(((chance >= 0) & (chance <= 1)).all(), "the probabilities are from 0 to 1")
            dtype = torch.promote_types(chance.dtype, torch.float32)
            hits = chance.new_empty(args[0].shape, dtype=dtype).uniform_(generator=generator) < chance
            return args[0].copy_(hits) if operator.writes else hits.to(chance.dtype)
        case "normal.Tensor_Tensor" | "normal.Tensor_float" | "normal.float_Tensor":
            mean, deviation = [*args, 1.0][:2]
            tensors = torch.broadcast_tensors(*(x for x in args if isinstance(x, Tensor)))
            if isinstance(deviation, Tensor):
                _private.assert_async((deviation >= 0).all(), "no standard deviation is negative")
            elif not deviation >= 0:
                return NotImplemented
            noise = tensors[0].new_empty(tensors[0].shape).normal_(generator=generator)
            # As in PyTorch, it requires a gradient, and that is zero.
            drawn = torch.where(noise.isnan(), mean + deviation, (noise * deviation + mean).detach())
            return drawn.to(noise.dtype)
        case "multinomial.default" if _is_a_race(*args, **kwargs):
            weights = args[0].detach()
            is_valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
            _private.assert_async(is_valid, "the probabilities are finite, not negative, and not all zero")
            times = torch.empty_like(weights).exponential_(generator=generator)
            return (weights / times).topk(args[1]).indices
    return NotImplemented


def _is_a_race(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> bool:
    """PyTorch then picks the largest weights, each divided by an exponential draw."""
    is_valid = weights.ndim in (1, 2) and weights.is_floating_point() and 0 < count <= weights.shape[-1]
    return is_valid and (count == 1 or not replacement)


def _drawn(recorder: Recorder, operator: Aten, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    symbolic = []

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return Meta(*described(list(Meta.of(value).densely())))
        if isinstance(value, tuple | list):
            return [described(item) for item in value]
        symbolic.extend([value] * isinstance(value, torch.SymInt))
        return Size.frozen(value)

    arguments, size = described(args), recorder.pending.run.size
    if recorder.sizes and recorder.sizes.has_length(symbolic):
        raise Unrecordable(recorder.origin(), "it draws a tensor whose size comes from data")

    def again(size: Callable[[Size], int]) -> Tensor:
        def filled(value: Any) -> Any:
            if type(value) is Meta:
                return Meta(*map(filled, value)).empty()
            if type(value) is list:
                return list(map(filled, value))
            return size(value) if type(value) is Size else value

        return operator.overload(*filled(arguments), **kwargs)  # type: ignore[no-any-return]

    with recorder.outside():
        tensor = again(size)
    recorder.actions.append(Draw(tensor, again))
    recorder.is_whole &= kwargs.get("generator") is None
    if not symbolic:
        return tensor
    with recorder.outside():
        meta = recorder.rules.result_of(operator, args, kwargs)
    return recorder.new(recorder.pending.borrow(tensor, meta), meta)
