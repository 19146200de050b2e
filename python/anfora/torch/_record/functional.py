"""Records `torch.func.grad` and `grad_and_value`, which `crates/aten` imports as the `grad` of a closure."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anfora.torch import _private
from anfora.torch._record.recorder import Recorder
from anfora.torch._record.stand_in import StandIn, real
from anfora.torch._tape.operators import ARGUMENT
from anfora.torch._tape.rules import Refusal
from anfora.torch._tape.tape import Tape, history


def grad_and_value(
    recorder: Recorder, original: Callable[..., Any], function: Callable[..., Any], argnums: Any,
    has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any],
) -> Any:  # fmt: skip
    given, structure = _private.tree_flatten(_private.slice_argnums(args, argnums, as_tuple=True))
    is_plain = bool(given) and all(isinstance(x, Tensor) and x.is_floating_point() for x in given)
    if recorder.is_eager or not is_plain or torch.is_inference_mode_enabled():
        return original(function, argnums, has_aux, args, kwargs)
    is_tracked = torch.is_grad_enabled()
    with torch.enable_grad():
        # An argument that has a history keeps it, for the gradients of its gradient.
        sources = [x if is_tracked and x.requires_grad else x.detach().requires_grad_() for x in given]
        own_leaves = [source for source, x in zip(sources, given, strict=True) if source is not x]
        variables = [_argument(recorder, x) for x in sources]
        positions = [at % len(args) for at in ((argnums,) if isinstance(argnums, int) else argnums)]
        chosen = dict(zip(positions, _private.tree_unflatten(variables, structure), strict=True))
        result = recorder.relay(function, *(chosen.get(at, x) for at, x in enumerate(args)), **kwargs)
        y = _differentiated(result, has_aux)
        if y.requires_grad:
            found = torch.autograd.grad(y, variables, None, True, is_tracked, materialize_grads=True)
        else:
            found = tuple(map(torch.zeros_like, variables))

    def handed_out(x: Tensor) -> Tensor:
        """As in PyTorch, a result requires a gradient only through tensors from outside the function."""
        if not x.requires_grad or (is_tracked and _has_other_leaves(recorder, x, own_leaves)):
            return x
        return x if x.is_leaf and not any(x is leaf for leaf in own_leaves) else x.detach()

    gradients = _private.tree_unflatten(found, structure)
    gradients = gradients[0] if isinstance(argnums, int) else gradients
    return _private.tree_map_only(Tensor, handed_out, (gradients, result))


def _argument(recorder: Recorder, x: Tensor) -> Tensor:
    """A variable of its own, so that the function's other uses of `x` add nothing to its gradient."""
    with recorder.lock, _private.DisableTorchFunction():
        result = recorder.operate(ARGUMENT, [x], {})
    return x.view_as(x) if isinstance(result, Refusal) else result


def _differentiated(result: Any, has_aux: bool) -> Tensor:
    """The checks and errors are those of PyTorch's own."""
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("grad_and_value(f)(*args): with has_aux, f must return a tuple (output, aux)")
    y = result[0] if has_aux else result
    if not isinstance(y, Tensor) or y.ndim:
        found = f"a tensor with {y.ndim} dims" if isinstance(y, Tensor) else type(y)
        raise RuntimeError(f"grad_and_value(f)(*args): f must return a scalar Tensor, but gave {found}")
    if has_aux and not all(isinstance(x, Tensor) for x in _private.tree_leaves(result[1])):
        raise RuntimeError("grad_and_value(f)(*args): aux must hold only tensors")
    return y


def _has_other_leaves(recorder: Recorder, x: Tensor, leaves: Sequence[Tensor]) -> bool:
    """Whether a gradient could flow from `x` to any tensor but these."""
    if not all(isinstance(tensor, StandIn) for tensor in [x, *leaves]):
        # A flush has moved some of the history into PyTorch's graph.
        return not leaves or recorder.with_values(lambda: _accumulates_elsewhere(real(x), leaves))
    slot, own = recorder.slot(x), frozenset(map(recorder.slot, leaves))

    def answer(tape: Tape) -> bool:
        nodes = history(filter(None, [tape.node(slot)]))
        return any(not node.sources and node.slot not in own for node in nodes)

    return recorder.pending.ask(("other leaves", slot, own), answer)


def _accumulates_elsewhere(x: Tensor, leaves: Sequence[Tensor]) -> bool:
    own = {id(real(leaf)) for leaf in leaves}
    seen, pending = set[Any](), [torch.autograd.graph.get_gradient_edge(x).node]
    while pending:
        if (node := pending.pop()) not in seen:
            # A compiled program's node has an empty leaf of its own.
            if hasattr(node, "variable") and id(node.variable) not in own and node.variable.numel():
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions if following is not None]
    return False
